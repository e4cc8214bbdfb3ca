#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/output_file.hpp"
#include "checkpoint/tensor.hpp"

namespace trelliq {

/// Safetensors files whose tensors are all declared first, and then written in any order, from any thread.
class TensorWriter {
 public:
  /// Makes a file at its full size, with these tensors' names, types and shapes.
  static void declare(const std::filesystem::path& path, std::span<const Tensor> tensors);

  /// Adds the tensors of a file that was declared. What was written before is kept.
  void open(const std::filesystem::path& path);

  /// They read back what was written.
  [[nodiscard]] const TensorMap& tensors() const { return tensors_; }

  template <class T>
  void write(const std::string& name, std::span<const T> values, std::int64_t first = 0) const {
    write_bytes(name, std::as_bytes(values), first * std::int64_t{sizeof(T)});
  }
  void sync() const;

 private:
  void write_bytes(const std::string& name, std::span<const std::byte> data, std::int64_t offset) const;

  std::vector<std::shared_ptr<const OutputFile>> files_;
  TensorMap tensors_;
};

}  // namespace trelliq
