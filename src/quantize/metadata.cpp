#include "quantize/metadata.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "checkpoint/json.hpp"
#include "checkpoint/safetensors.hpp"
#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq::quantize {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

/// The release of ExLlamaV3 whose files these are.
constexpr const char* kFormatVersion = "1.4.1";

json bits_number(int half_bits) { return half_bits % 2 == 0 ? json(half_bits / 2) : json(half_bits / 2.0); }

json describe_conversion(const Source& source, const Rates& rates, const Text& text) {
  double half_bits = 0;
  double weights = 0;
  for (const Matrix* matrix : matrices_of(source.program, source.layers())) {
    half_bits += static_cast<double>(padded_weights(*matrix)) * rates.at(matrix->name);
    weights += static_cast<double>(padded_weights(*matrix));
  }
  json about = {{"quant_method", "exl3"}, {"version", kFormatVersion},
                {"quantizer", "trelliq"}, {"bits", std::round(50 * half_bits / weights) / 100},
                {"head_bits", 16},        {"calibration", {{"rows", text.rows.size()}, {"cols", text.longest_row()}}},
                {"out_scales", "always"}, {"codebook", "mul1"}};
  const auto note = [&](const char* key, const Matrix& matrix) {
    if (const auto rate = rates.find(matrix.name); rate != rates.end()) about[key] = bits_number(rate->second);
  };
  note("head_bits", source.head());
  note("embedding_bits", source.embedding());
  if (!source.mtp_segments.empty()) note("mtp_bits", *matrices_of(source.with_mtp, source.mtp_segments).front());
  if (!source.tower.empty()) note("vision_bits", source.tower.front());
  return about;
}

/// By module, for the language model.
json describe_storage(const Source& source, const Rates& rates, const TensorMap& tensors) {
  constexpr std::array kTorchTypes = {"float16", "bfloat16", "float32", "int16", "int32"};  // In DType's order.
  std::set<std::string> own = {source.embedding().name, source.head().name};
  for (const Tensor& vector : source.program.vectors) own.insert(vector.name.substr(0, vector.name.rfind('.')));
  json storage = json::object();
  for (const auto& [name, tensor] : tensors) {
    const std::string module = name.substr(0, name.rfind('.'));
    if (!own.contains(module) && !name.starts_with(source.layer_prefix())) continue;
    json& entry = storage[module];
    entry["stored_tensors"][name] = {{"shape", tensor.shape},
                                     {"n_bytes", tensor.bytes()},
                                     {"dtype", std::string("torch.") + kTorchTypes.at(static_cast<int>(tensor.dtype))}};
    if (!name.ends_with(".mul1")) continue;
    entry["quant_format"] = "exl3";
    entry["bits_per_weight"] = bits_number(rates.at(module));
    entry["mul1_multiplier"] = scramble_of(exl3::Codebook::kMul1).factor;
  }
  return storage;
}

/// Weights in any format, their indices, and what describes another quantization.
bool is_about_weights(const std::string& name) {
  constexpr std::array<std::string_view, 15> kEndings = {".safetensors",
                                                         ".index.json",
                                                         ".bin",
                                                         ".pt",
                                                         ".pth",
                                                         ".ckpt",
                                                         ".gguf",
                                                         ".onnx",
                                                         ".onnx_data",
                                                         ".h5",
                                                         ".msgpack",
                                                         ".ot",
                                                         "quant_config.json",
                                                         "quantization_config.json",
                                                         "recipe.yaml"};
  return std::ranges::any_of(kEndings, [&](std::string_view ending) { return name.ends_with(ending); });
}

void copy_other_files(const fs::path& from, const fs::path& to) {
  // Tokenizers are the largest files that a model needs.
  constexpr std::int64_t kLargestCopy = 256 * kMiB;
  std::error_code error;
  for (fs::directory_iterator entry(from, error), end; !error && entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    std::error_code unreadable;
    const auto bytes = static_cast<std::int64_t>(entry->file_size(unreadable));
    if (unreadable || bytes > kLargestCopy || name.starts_with('.') || name == "config.json" || is_about_weights(name))
      continue;
    std::string contents(bytes, '\0');
    if (!std::ifstream(entry->path(), std::ios::binary).read(contents.data(), bytes)) {
      throw CheckpointError(concat("Cannot read ", quote(entry->path().string()),
                                   " to copy it. Check its permissions, and start the conversion again."));
    }
    write_whole_file(to / name, contents);
  }
}

void write_json(const fs::path& path, const json& value) { write_whole_file(path, value.dump(4) + "\n"); }

}  // namespace

void write_metadata(const WorkFolder& folder, const Source& source, const Rates& rates, const Text& text) {
  copy_other_files(source.folder, folder.files());
  TensorMap tensors;
  json files = json::object();
  std::int64_t bytes = 0;
  for (const fs::path& shard : folder.shards()) {
    for (const auto& [name, tensor] : read_safetensors(shard)) {
      tensors.emplace(name, tensor);
      files[name] = shard.filename().string();
      bytes += tensor.bytes();
    }
  }
  if (folder.shards().size() > 1) {
    write_json(folder.files() / "model.safetensors.index.json",
               {{"metadata", {{"total_size", bytes}}}, {"weight_map", files}});
  }

  json config = read_json_object(source.folder / "config.json");
  json about = describe_conversion(source, rates, text);
  if (source.checkpoint.config.has("quantization_config"))
    about["original_quantization_config"] = config["quantization_config"];
  config["quantization_config"] = about;
  about["tensor_storage"] = describe_storage(source, rates, tensors);
  write_json(folder.files() / "quantization_config.json", about);
  write_json(folder.files() / "config.json", config);
}

}  // namespace trelliq::quantize
