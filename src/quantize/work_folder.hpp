#pragma once

// An unfinished conversion. docs/converting.md describes its files, which later releases must go on reading.

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "checkpoint/output_file.hpp"
#include "quantize/allocation.hpp"
#include "quantize/text_rows.hpp"
#include "trelliq/error.hpp"

namespace trelliq::quantize {

/// All that the result depends on but the source, as messages spell it.
using Settings = std::map<std::string, std::string>;

/// Throws unless `output` is absent, empty, or an unfinished conversion.
void check_output(const std::filesystem::path& output);

[[noreturn]] void fail_damaged(const std::filesystem::path& file);

/// read(file), for one of the folder's. The readers' own advice, to download it again, would be wrong.
template <class Read>
auto read_stored(const std::filesystem::path& file, const Read& read) try {
  return read(file);
} catch (const CheckpointError&) {
  fail_damaged(file);
}

TensorMap read_stored_tensors(const std::filesystem::path& file);

class WorkFolder {
 public:
  /// Takes `output` for this process. Throws if it holds anything but an unfinished conversion with these settings.
  WorkFolder(std::filesystem::path output, Settings settings);
  WorkFolder(const WorkFolder&) = delete;
  WorkFolder& operator=(const WorkFolder&) = delete;
  /// Leaves nothing behind if no text was stored.
  ~WorkFolder();

  // Each stage's mark is written last, and whole.

  [[nodiscard]] bool has_text() const { return source_digest_.has_value(); }
  void store_text(const Text& text, const std::string& source_digest);
  /// Throws unless the source is the one that it was stored for.
  [[nodiscard]] Text read_text(const std::string& source_digest) const;

  [[nodiscard]] std::filesystem::path survey_file() const { return work_ / "survey.safetensors"; }
  /// The mark of the survey.
  void store_rates(const Rates& rates) const;
  /// Throws unless they are of the same matrices as `needed`.
  [[nodiscard]] std::optional<Rates> read_rates(const Rates& needed) const;

  /// Holds the result as it is made.
  [[nodiscard]] std::filesystem::path files() const { return work_ / "files"; }
  void clear_files() const;
  [[nodiscard]] std::vector<std::filesystem::path> shards() const;
  [[nodiscard]] std::filesystem::path journal_file() const { return work_ / "finished.txt"; }

  /// Whether only publish() is left to do.
  [[nodiscard]] bool is_whole() const;
  /// Moves the files to the output, config.json last, and removes the rest.
  void publish();

  /// Throws unless the disk has room for this much more.
  void require_space(std::int64_t bytes) const;

 private:
  void read_manifest();

  std::filesystem::path output_;
  std::filesystem::path work_;
  Settings settings_;
  bool made_output_ = false;
  std::optional<OutputFile> lock_;
  std::optional<std::string> source_digest_;
};

}  // namespace trelliq::quantize
