#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "checkpoint/tensor.hpp"

namespace trelliq {

/// Throws WriteError with errno's reason. `doing` completes "Cannot ...".
[[noreturn]] void fail_to_write(const std::string& doing, int error);

/// A file that is written in place, and read back. It is made if it doesn't exist. Writing is safe from several
/// threads.
class OutputFile final : public Storage {
 public:
  explicit OutputFile(const std::filesystem::path& path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile() override;

  [[nodiscard]] std::int64_t size() const;
  /// Also takes the disk space, where the file system can, so that it doesn't run out later.
  void resize(std::int64_t bytes) const;
  void write(std::int64_t offset, std::span<const std::byte> data) const;
  /// Returns once all that was written is on the disk.
  void sync() const;
  /// Whether it got the lock that only one open file can hold. Closing it, or the process's end, lets go.
  [[nodiscard]] bool try_lock() const;

  void read(std::int64_t offset, std::int64_t bytes, void* to) const override;
  [[nodiscard]] std::string label() const override { return label_; }

 private:
  std::string label_;
  int descriptor_;
};

/// Returns once the folder's list of files is on the disk.
void sync_folder(const std::filesystem::path& folder);

/// After a crash the file is either as it was, or whole.
void write_whole_file(const std::filesystem::path& path, std::string_view text);

}  // namespace trelliq
