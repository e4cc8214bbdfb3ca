#pragma once

#include <filesystem>
#include <string>

#include "checkpoint/tensor.hpp"

namespace trelliq {

/// Throws unless the open file has all of these bytes.
void read_exactly(int descriptor, const std::string& label, std::int64_t offset, std::int64_t bytes, void* to);

/// A file of a model folder, open for reading. It is read rather than mapped: backends reorder the weights anyway,
/// and a file that shrinks meanwhile then gives an error, not a signal.
class File final : public Storage {
 public:
  /// Throws if it is unreadable, or is the Git LFS or git-annex pointer to a file that was never fetched.
  explicit File(const std::filesystem::path& path);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() override;

  void read(std::int64_t offset, std::int64_t bytes, void* to) const override;
  [[nodiscard]] std::string text(std::int64_t offset, std::int64_t bytes) const;
  [[nodiscard]] std::string label() const override { return label_; }
  [[nodiscard]] std::int64_t size() const { return size_; }

 private:
  void check();

  std::string label_;
  int descriptor_;
  std::int64_t size_ = 0;
};

}  // namespace trelliq
