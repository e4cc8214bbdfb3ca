#include "checkpoint/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

[[noreturn]] void fail_to_read(const std::string& label) {
  const std::string reason = std::generic_category().message(errno);
  throw CheckpointError(concat("Cannot read ", label, ": ", reason, ". Check the file, or download it again."));
}

}  // namespace

void read_exactly(int descriptor, const std::string& label, std::int64_t offset, std::int64_t bytes, void* to) {
  for (std::int64_t done = 0; done < bytes;) {
    const ssize_t count = pread(descriptor, static_cast<char*>(to) + done, bytes - done, offset + done);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to_read(label);
    if (count == 0) throw CheckpointError(label + " was truncated while it was being read. Download it again.");
    done += count;
  }
}

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
File::File(const std::filesystem::path& path)
    : label_(quote(path.string())), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) fail_to_read(label_);
  try {
    check();
  } catch (...) {
    close(descriptor_);
    throw;
  }
}

File::~File() { close(descriptor_); }

void File::check() {
  struct stat status = {};
  if (fstat(descriptor_, &status) != 0) fail_to_read(label_);
  if (!S_ISREG(status.st_mode)) throw CheckpointError(label_ + " is not a regular file. Download it again.");
  size_ = status.st_size;
  const std::string start = text(0, std::min<std::int64_t>(size_, 64));
  if (start.find("version https://git-lfs") != std::string::npos) {
    throw CheckpointError(label_ + " is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.");
  }
  if (start.starts_with("/annex/objects/")) {
    throw CheckpointError(label_ + " is a git-annex pointer, not the file itself. Run `git annex get` in its folder.");
  }
}

void File::read(std::int64_t offset, std::int64_t bytes, void* to) const {
  read_exactly(descriptor_, label_, offset, bytes, to);
}

std::string File::text(std::int64_t offset, std::int64_t bytes) const {
  std::string result(bytes, '\0');
  read(offset, bytes, result.data());
  return result;
}

}  // namespace trelliq
