#include "checkpoint/output_file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "checkpoint/file.hpp"
#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq {

void fail_to_write(const std::string& doing, int error) {
  const bool full = error == ENOSPC || error == EDQUOT;
  throw WriteError(concat("Cannot ", doing, ": ", full ? "the disk is full" : std::generic_category().message(error),
                          full             ? ". Free some space"
                          : error == EFBIG ? ". Move the folder to a disk that takes larger files"
                                           : ". Check the folder and its permissions",
                          ", and start the conversion again: it goes on where it stopped."));
}

OutputFile::OutputFile(const std::filesystem::path& path)
    : label_(quote(path.string())), descriptor_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666)) {
  if (descriptor_ < 0) fail_to_write("write " + label_, errno);
}

OutputFile::~OutputFile() { close(descriptor_); }

std::int64_t OutputFile::size() const {
  struct stat status = {};
  if (fstat(descriptor_, &status) != 0) fail_to_write("read " + label_, errno);
  return status.st_size;
}

void OutputFile::resize(std::int64_t bytes) const {
  const bool no_room = bytes > 0 && fallocate(descriptor_, 0, 0, bytes) != 0 && (errno == ENOSPC || errno == EDQUOT);
  if (no_room || ftruncate(descriptor_, bytes) != 0) {
    const int error = errno;
    fail_to_write(concat("write the ", format_bytes(bytes), " of ", label_), error);
  }
}

void OutputFile::write(std::int64_t offset, std::span<const std::byte> data) const {
  while (!data.empty()) {
    const ssize_t count = pwrite(descriptor_, data.data(), data.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) fail_to_write("write " + label_, count == 0 ? ENOSPC : errno);
    data = data.subspan(count);
    offset += count;
  }
}

void OutputFile::sync() const {
  if (fsync(descriptor_) != 0 && errno != EINVAL) fail_to_write("write " + label_, errno);
}

// A file system without locks is no reason to refuse.
bool OutputFile::try_lock() const { return flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK; }

void OutputFile::read(std::int64_t offset, std::int64_t bytes, void* to) const {
  read_exactly(descriptor_, label_, offset, bytes, to);
}

void sync_folder(const std::filesystem::path& folder) {
  // Some file systems can't, and order such changes themselves.
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;
  fsync(descriptor);
  close(descriptor);
}

void write_whole_file(const std::filesystem::path& path, std::string_view text) {
  const std::filesystem::path draft = path.string() + ".part";
  {
    const OutputFile file(draft);
    file.resize(std::ssize(text));
    file.write(0, std::as_bytes(std::span(text)));
    file.sync();
  }
  if (rename(draft.c_str(), path.c_str()) != 0) fail_to_write("write " + quote(path.string()), errno);
  sync_folder(path.parent_path());
}

}  // namespace trelliq
