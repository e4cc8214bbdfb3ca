#include "checkpoint/safetensors.hpp"

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>
#include <string_view>

#include "checkpoint/file.hpp"
#include "checkpoint/json.hpp"
#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little);

constexpr std::int64_t kLengthBytes = 8;
constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr std::int64_t kMaxNumber = std::int64_t{1} << 56;
constexpr std::size_t kMaxDimensions = 16;

[[noreturn]] void fail(const std::string& problem) { throw CheckpointError(problem + ". Download the file again."); }

DType parse_dtype(const json& name) {
  return static_cast<DType>(std::ranges::find(kDTypeNames, name.get_ref<const std::string&>()) - kDTypeNames.begin());
}

std::vector<std::int64_t> parse_numbers(const json& entry, const char* key, const Tensor& tensor) {
  const auto list = entry.find(key);
  const auto valid = [](const json& n) { return n.is_number_unsigned() && n.get<std::uint64_t>() <= kMaxNumber; };
  if (list == entry.end() || !list->is_array() || list->size() > kMaxDimensions ||
      !std::all_of(list->begin(), list->end(), valid)) {
    fail(concat(tensor.label(), " has invalid ", key, " in the header"));
  }
  return list->get<std::vector<std::int64_t>>();
}

std::string read_header(const File& file) {
  if (file.size() < kLengthBytes) fail(concat(file.label(), " is truncated: it has only ", file.size(), " bytes"));
  const std::string start = file.text(0, kLengthBytes);
  if (start.starts_with("GGUF")) {
    throw CheckpointError(file.label() + " is a GGUF file. Use an EXL3 or unquantized version of the model.");
  }
  std::uint64_t length = 0;
  file.read(0, kLengthBytes, &length);
  if (length > kMaxHeaderBytes) {
    fail(concat(file.label(), " is damaged or not a safetensors file: it announces a header of ", length,
                " bytes, and the limit is ", kMaxHeaderBytes));
  }
  if (kLengthBytes + static_cast<std::int64_t>(length) > file.size()) {
    fail(concat(file.label(), " is truncated: it has ", file.size(), " bytes, and its header alone needs ", length));
  }
  return file.text(kLengthBytes, static_cast<std::int64_t>(length));
}

struct Extent {
  std::int64_t begin;
  std::int64_t end;
  const Tensor* tensor;
};

void check_size(const Extent& extent) {
  const Tensor& tensor = *extent.tensor;
  double bound = 1;  // Zeros count as ones, so that no partial product can overflow either.
  for (const std::int64_t size : tensor.shape) bound *= static_cast<double>(std::max<std::int64_t>(size, 1));
  if (bound > kMaxNumber || (tensor.dtype != DType::kOther && tensor.bytes() != extent.end - extent.begin)) {
    fail(concat(tensor.label(), " has shape ", format_shape(tensor.shape), ", which contradicts its data_offsets of ",
                extent.end - extent.begin, " bytes"));
  }
}

void check_extents(std::vector<Extent>& extents, const File& file) {
  std::ranges::sort(extents, {}, [](const Extent& extent) { return std::pair(extent.begin, extent.end); });
  const Extent* previous = nullptr;
  for (const Extent& extent : extents) {
    if (extent.end > file.size()) {
      fail(concat(file.label(), " is truncated or damaged: it has ", file.size(), " bytes, but the offsets of tensor ",
                  quote(extent.tensor->name), " end outside the file, at byte ", extent.end));
    }
    check_size(extent);
    if (extent.begin == extent.end) continue;
    if (previous != nullptr && extent.begin < previous->end) {
      fail(concat(extent.tensor->label(), " overlaps tensor ", quote(previous->tensor->name)));
    }
    previous = &extent;
  }
}

/// Some downloaders make a file at its full size first, so one that was cut off ends in zeros. A trellis is noise.
void check_last_trellis(const std::vector<Extent>& extents, const File& file) {
  constexpr std::int64_t kChecked = 2048;
  const auto last = std::find_if(extents.rbegin(), extents.rend(), [](const Extent& extent) {
    return extent.tensor->name.ends_with(".trellis") && extent.end - extent.begin >= kChecked;
  });
  const auto zeros_before = [&](std::int64_t end) {
    return file.text(end - kChecked, kChecked).find_first_not_of('\0') == std::string::npos;
  };
  if (last != extents.rend() && zeros_before(last->end) && zeros_before(file.size())) {
    throw CheckpointError(file.label() + " ends in zeros, as after an unfinished download. Download it again.");
  }
}

}  // namespace

TensorMap read_safetensors(const std::filesystem::path& path, Contents contents) {
  const auto file = std::make_shared<const File>(path);
  const std::string header_text = read_header(*file);
  const std::int64_t data_start = kLengthBytes + std::ssize(header_text);
  const json header = parse_json_object(header_text, "The header of " + file->label());

  TensorMap tensors;
  std::vector<Extent> extents;
  for (auto entry = header.begin(); entry != header.end(); ++entry) {
    if (entry.key() == "__metadata__") continue;
    Tensor& tensor = tensors.try_emplace(tensors.end(), entry.key())->second;  // The header is sorted.
    tensor.name = entry.key();
    tensor.storage = file;
    const auto dtype = entry->find("dtype");
    if (dtype == entry->end() || !dtype->is_string()) fail(tensor.label() + " has no dtype in the header");
    tensor.dtype = parse_dtype(*dtype);
    tensor.shape = parse_numbers(*entry, "shape", tensor);
    const auto offsets = parse_numbers(*entry, "data_offsets", tensor);
    if (offsets.size() != 2 || offsets[0] > offsets[1])
      fail(tensor.label() + " has invalid data_offsets in the header");
    tensor.offset = data_start + offsets[0];
    extents.push_back({tensor.offset, data_start + offsets[1], &tensor});
  }
  check_extents(extents, *file);
  if (contents == Contents::kWhole) check_last_trellis(extents, *file);
  return tensors;
}

}  // namespace trelliq
