#include "checkpoint/tensor_writer.hpp"

#include <nlohmann/json.hpp>

#include "checkpoint/safetensors.hpp"
#include "core/math.hpp"
#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq {

void TensorWriter::declare(const std::filesystem::path& path, std::span<const Tensor> tensors) {
  nlohmann::json entries = nlohmann::json::object();
  std::int64_t end = 0;
  for (const Tensor& tensor : tensors) {
    nlohmann::json& entry = entries[tensor.name];
    entry["dtype"] = kDTypeNames.at(static_cast<int>(tensor.dtype));
    entry["shape"] = tensor.shape;
    entry["data_offsets"] = Shape{end, end + tensor.bytes()};
    end += tensor.bytes();
  }
  std::string header = entries.dump();
  header.resize(round_up(header.size(), 8), ' ');
  const std::int64_t length = std::ssize(header);
  const OutputFile file(path);
  file.resize(0);
  file.resize(std::int64_t{sizeof length} + length + end);
  file.write(0, std::as_bytes(std::span(&length, 1)));
  file.write(sizeof length, std::as_bytes(std::span(header)));
  file.sync();
}

void TensorWriter::open(const std::filesystem::path& path) {
  TensorMap more = read_safetensors(path, Contents::kBeingWritten);
  files_.push_back(std::make_shared<OutputFile>(path));
  for (auto& [name, tensor] : more) tensor.storage = files_.back();
  tensors_.merge(more);
}

void TensorWriter::write_bytes(const std::string& name, std::span<const std::byte> data, std::int64_t offset) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end() || offset + std::ssize(data) > found->second.bytes()) {
    throw Error(concat("Tensor ", quote(name), " was not declared with room for what is written to it."));
  }
  static_cast<const OutputFile&>(*found->second.storage).write(found->second.offset + offset, data);
}

void TensorWriter::sync() const {
  for (const auto& file : files_) file->sync();
}

}  // namespace trelliq
