#include "quantize/work_folder.hpp"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <ranges>
#include <utility>

#include "checkpoint/json.hpp"
#include "checkpoint/safetensors.hpp"
#include "checkpoint/tensor_writer.hpp"
#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq::quantize {
namespace {

namespace fs = std::filesystem;

constexpr int kFormat = 1;
constexpr const char* kManifest = "conversion.json";
constexpr const char* kTextFile = "calibration.safetensors";
constexpr const char* kRatesFile = "rates.json";
constexpr const char* kWholeMark = "whole";
constexpr const char* kLockFile = "lock";
constexpr const char* kConfigFile = "config.json";

bool is_there(const fs::path& path) {
  std::error_code absent;
  return fs::exists(fs::symlink_status(path, absent));
}

/// The names in a folder, if it is one.
std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  std::ranges::sort(names);
  return names;
}

void expect_done(const std::error_code& error, const char* doing, const fs::path& path) {
  if (error) fail_to_write(concat(doing, " ", quote(path.string())), error.value());
}

bool make_folder(const fs::path& folder) {
  std::error_code error;
  const bool made = fs::create_directories(folder, error);
  expect_done(error, "make the folder", folder);
  return made;
}

void erase_path(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  expect_done(error, "remove", path);
}

/// Whether its files are whole, and being moved or moved already.
bool is_published(const fs::path& output) {
  const fs::path work = output / kUnfinishedFolder;
  if (is_there(work / kWholeMark)) return true;
  // The mark goes just before the lock and the folder.
  const std::vector<std::string> left = names_in(work);
  return is_there(work) && is_there(output / kConfigFile) && std::ranges::count(left, kLockFile) == std::ssize(left);
}

}  // namespace

void fail_damaged(const fs::path& file) {
  throw CheckpointError(concat("The unfinished conversion's ", quote(file.string()),
                               " is damaged. Delete the output folder, and start again."));
}

TensorMap read_stored_tensors(const fs::path& file) {
  return read_stored(file, [](const fs::path& path) { return read_safetensors(path); });
}

void check_output(const fs::path& output) {
  const fs::path work = output / kUnfinishedFolder;
  const std::string label = quote(output.string());
  if (output.empty()) throw ArgumentError("The output folder has no name. Give one.");
  if (std::error_code error; is_there(output) && !fs::is_directory(output, error)) {
    throw ArgumentError(concat("The output ", label, " is not a folder. Give a new or empty folder."));
  }
  if (is_there(work / kManifest) || is_published(output)) return;
  for (const std::string& name : names_in(output)) {
    if (name == kUnfinishedFolder || name == "lost+found") continue;
    throw ArgumentError(concat("The output folder ", label, " is not empty: it has ",
                               is_there(output / kConfigFile) ? "a model" : quote(name),
                               ". Give a new or empty folder; nothing is ever overwritten."));
  }
}

WorkFolder::WorkFolder(fs::path output, Settings settings)
    : output_(std::move(output)), work_(output_ / kUnfinishedFolder), settings_(std::move(settings)) {
  check_output(output_);
  made_output_ = make_folder(output_);
  make_folder(work_);
  if (!lock_.emplace(work_ / kLockFile).try_lock()) {
    throw ArgumentError(
        concat("Another process is converting into ", quote(output_.string()), ". Wait for it, or stop it."));
  }
  if (is_there(work_ / kManifest)) read_manifest();
}

WorkFolder::~WorkFolder() {
  std::error_code ignored;
  if (has_text() || is_there(work_ / kWholeMark)) return;
  for (const std::string& name : {concat(kManifest, ".part"), concat(kTextFile), concat(kLockFile)})
    fs::remove(work_ / name, ignored);
  fs::remove(work_, ignored);
  if (made_output_) fs::remove(output_, ignored);
}

void WorkFolder::read_manifest() {
  const Config manifest = Config::read(work_ / kManifest);
  if (const int format = manifest.require<int>("format"); format != kFormat) {
    throw CheckpointError(concat("The conversion in ", quote(output_.string()),
                                 " was started by a later Trelliq, in format ", format,
                                 ". Upgrade Trelliq to finish it."));
  }
  const Config stored = manifest.section("settings");
  for (const auto& [name, value] : settings_) {
    const auto was = stored.require<std::string>(name);
    if (was == value) continue;
    const bool other_text = was.starts_with("given text") && value.starts_with("given text");  // Digests tell nothing.
    throw ArgumentError(
        concat("The unfinished conversion in ", quote(output_.string()), " has ",
               other_text ? "another calibration text" : concat(name, " ", quote(was), ", not ", quote(value)),
               ". Use the same settings to resume it, or delete the folder to start over."));
  }
  source_digest_ = manifest.require<std::string>("source");
}

void WorkFolder::store_text(const Text& text, const std::string& source_digest) {
  std::vector<int> lengths;
  std::ranges::transform(text.rows, std::back_inserter(lengths), &Range::count);
  const std::array<Tensor, 2> tensors = {Tensor{"tokens", DType::kI32, {text.size()}, nullptr},
                                         Tensor{"row_lengths", DType::kI32, {std::ssize(lengths)}, nullptr}};
  TensorWriter::declare(work_ / kTextFile, tensors);
  TensorWriter writer;
  writer.open(work_ / kTextFile);
  writer.write<TokenId>("tokens", text.tokens);
  writer.write<int>("row_lengths", lengths);
  writer.sync();
  const nlohmann::json manifest = {{"format", kFormat}, {"settings", settings_}, {"source", source_digest}};
  write_whole_file(work_ / kManifest, manifest.dump(1, ' ', false, nlohmann::json::error_handler_t::replace));
  source_digest_ = source_digest;
}

Text WorkFolder::read_text(const std::string& source_digest) const {
  if (source_digest != source_digest_) {
    throw ArgumentError(concat("The unfinished conversion in ", quote(output_.string()),
                               " is of a model with other weights or another config.json. Give the same source to "
                               "resume it, or another folder."));
  }
  const TensorMap tensors = read_stored_tensors(work_ / kTextFile);
  const auto numbers = [&](const char* name) {
    const auto found = tensors.find(name);
    if (found == tensors.end() || found->second.dtype != DType::kI32) fail_damaged(work_ / kTextFile);
    return found->second.values<int>();
  };
  const std::vector<TokenId> tokens = numbers("tokens");
  Text text;
  for (const int length : numbers("row_lengths")) {
    if (length < 1 || length > std::ssize(tokens) - text.size()) fail_damaged(work_ / kTextFile);
    text.add(std::span(tokens).subspan(text.size(), length));
  }
  return text;
}

void WorkFolder::store_rates(const Rates& rates) const {
  nlohmann::json bits = nlohmann::json::object();
  for (const auto& [name, half_bits] : rates) bits[name] = half_bits / 2.0;
  write_whole_file(work_ / kRatesFile, bits.dump(1));
}

std::optional<Rates> WorkFolder::read_rates(const Rates& needed) const {
  if (!is_there(work_ / kRatesFile)) return std::nullopt;
  const nlohmann::json stored = read_stored(work_ / kRatesFile, read_json_object);
  Rates rates;
  for (const auto& [name, bits] : stored.items()) {
    if (!bits.is_number() || bits < 1 || bits > 8) fail_damaged(work_ / kRatesFile);
    rates[name] = static_cast<int>(2 * bits.get<double>());
  }
  if (!std::ranges::equal(rates | std::views::keys, needed | std::views::keys)) fail_damaged(work_ / kRatesFile);
  return rates;
}

void WorkFolder::clear_files() const {
  erase_path(files());
  make_folder(files());
}

std::vector<fs::path> WorkFolder::shards() const {
  std::vector<fs::path> paths;
  for (const std::string& name : names_in(files())) {
    if (name.ends_with(".safetensors")) paths.push_back(files() / name);
  }
  return paths;
}

bool WorkFolder::is_whole() const { return is_published(output_); }

void WorkFolder::publish() {
  std::vector<std::string> names = names_in(files());
  std::ranges::stable_partition(names, [](const std::string& name) { return name != kConfigFile; });
  for (const std::string& name : names) {
    if (!is_there(output_ / name)) continue;
    throw ArgumentError(
        concat(quote((output_ / name).string()), " is in the way. Move it, and start the conversion again."));
  }
  sync_folder(files());
  write_whole_file(work_ / kWholeMark, "");
  for (const std::string& name : names) {
    if (name == kConfigFile) sync_folder(output_);
    std::error_code error;
    fs::rename(files() / name, output_ / name, error);
    expect_done(error, "write", output_ / name);
  }
  sync_folder(output_);
  for (const std::string& name : names_in(work_)) {
    if (name != kWholeMark && name != kLockFile) erase_path(work_ / name);
  }
  erase_path(work_ / kWholeMark);
  // A network file system keeps a deleted file in its folder while it is open.
  lock_.reset();
  erase_path(work_);
}

void WorkFolder::require_space(std::int64_t bytes) const {
  std::error_code unknown;
  const fs::space_info space = fs::space(work_, unknown);
  if (unknown || space.capacity == 0 || std::cmp_greater_equal(space.available, bytes)) return;
  throw WriteError(concat("The disk is too full for ", quote(output_.string()), ": the conversion needs about ",
                          format_bytes(bytes), ", and ", format_bytes(static_cast<std::int64_t>(space.available)),
                          " is free. Free some space, or give a folder on another disk."));
}

}  // namespace trelliq::quantize
