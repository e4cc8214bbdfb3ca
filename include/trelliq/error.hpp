#pragma once

#include <stdexcept>

namespace trelliq {

/// The base of everything Trelliq throws. Messages say what failed and what to do.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A model folder is damaged, incomplete or of a kind that Trelliq doesn't run.
class CheckpointError : public Error {
 public:
  using Error::Error;
};

/// An option or a request is invalid.
class ArgumentError : public Error {
 public:
  using Error::Error;
};

/// A prompt doesn't fit in the context.
class ContextError : public ArgumentError {
 public:
  using ArgumentError::ArgumentError;
};

/// The device has too little free memory.
class OutOfMemoryError : public Error {
 public:
  using Error::Error;
};

/// A file could not be written, as on a full disk.
class WriteError : public Error {
 public:
  using Error::Error;
};

/// The device is absent, unsupported by this build, or has failed.
class DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace trelliq
