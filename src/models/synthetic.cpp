#include "models/synthetic.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>

#include "checkpoint/exl3.hpp"
#include "core/half.hpp"
#include "core/text.hpp"
#include "models/spec.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

struct LlamaShape {
  std::string_view name;
  int hidden;
  int layers;
  int heads;
  int kv_heads;
  int intermediate;
};

constexpr std::array kShapes = {LlamaShape{"llama-1b", 2048, 16, 32, 8, 8192},
                                LlamaShape{"llama-8b", 4096, 32, 32, 8, 14336},
                                LlamaShape{"llama-70b", 8192, 80, 64, 8, 28672}};
constexpr int kVocabulary = 128256;
constexpr int kHeadBits = 6;

/// 16-bit words that are random in the bits of `varying`, and otherwise equal to `fixed`.
class NoiseStorage final : public Storage {
 public:
  NoiseStorage(std::uint64_t seed, std::uint16_t varying, std::uint16_t fixed)
      : seed_(seed), varying_(varying * kEveryWord), fixed_(fixed * kEveryWord) {}

  void read(std::int64_t offset, std::int64_t bytes, void* to) const override {
    for (std::int64_t done = 0; done < bytes;) {
      const std::int64_t skip = (offset + done) % 8;
      const std::uint64_t word = ((mix_bits(seed_ + (offset + done) / 8) & varying_) | fixed_) >> (8 * skip);
      const std::int64_t count = std::min(8 - skip, bytes - done);
      char* at = static_cast<char*>(to) + done;
      count == 8 ? std::memcpy(at, &word, 8) : std::memcpy(at, &word, count);  // A constant size compiles to a store.
      done += count;
    }
  }
  [[nodiscard]] std::string label() const override { return "memory"; }

 private:
  static constexpr std::uint64_t kEveryWord = 0x0001000100010001;
  std::uint64_t seed_;
  std::uint64_t varying_;
  std::uint64_t fixed_;
};

struct Generator {
  static constexpr std::uint16_t kSign = 0x8000;
  Checkpoint checkpoint;
  exl3::Format format;

  void add(const std::string& name, DType dtype, const Shape& shape, std::uint16_t varying, float fixed) {
    const std::uint64_t seed = mix_bits(checkpoint.tensors.size());
    checkpoint.tensors[name] = {name, dtype, shape,
                                std::make_shared<NoiseStorage>(seed, varying, float_to_half(fixed))};
  }

  void norm(const std::string& name, int width) { add(name + ".weight", DType::kF16, {width}, 0, 1); }

  void linear(const std::string& name, int inputs, int outputs, int half_bits = 0) {
    const int words = 8 * (half_bits != 0 ? half_bits : format.half_bits);
    add(name + ".trellis", DType::kI16, {inputs / exl3::kTile, outputs / exl3::kTile, words}, 0xFFFF, 0);
    add(name + ".suh", DType::kF16, {inputs}, kSign, 1 / std::sqrt(static_cast<float>(inputs)));
    add(name + ".svh", DType::kF16, {outputs}, kSign, 1);
    if (format.codebook == exl3::Codebook::k3Inst) return;
    add(concat(name, ".", exl3::kCodebookNames.at(static_cast<int>(format.codebook))), DType::kI32, {}, 0, 0);
  }

  void layer(const std::string& prefix, const LlamaShape& shape) {
    const int kv_width = shape.hidden / shape.heads * shape.kv_heads;
    norm(prefix + "input_layernorm", shape.hidden);
    linear(prefix + "self_attn.q_proj", shape.hidden, shape.hidden);
    linear(prefix + "self_attn.k_proj", shape.hidden, kv_width);
    linear(prefix + "self_attn.v_proj", shape.hidden, kv_width);
    linear(prefix + "self_attn.o_proj", shape.hidden, shape.hidden);
    norm(prefix + "post_attention_layernorm", shape.hidden);
    linear(prefix + "mlp.gate_proj", shape.hidden, shape.intermediate);
    linear(prefix + "mlp.up_proj", shape.hidden, shape.intermediate);
    linear(prefix + "mlp.down_proj", shape.intermediate, shape.hidden);
  }
};

exl3::Format parse_format(const SyntheticModel& model) {
  const auto* codebook = std::ranges::find(exl3::kCodebookNames, model.codebook);
  if (codebook == exl3::kCodebookNames.end()) {
    throw ArgumentError(concat("The codebook must be mul1, mcg or 3inst, not ", quote(model.codebook), "."));
  }
  const double half_bits = model.bits >= 1 && model.bits <= 8 ? 2 * model.bits : 0;
  const exl3::Format format = {static_cast<exl3::Codebook>(codebook - exl3::kCodebookNames.begin()),
                               static_cast<int>(half_bits)};
  if (format.half_bits != half_bits || !format.valid()) {
    throw ArgumentError(concat("The bits must be 1 to 8, or with mul1 also 1.5, 2.5 or 3.5, not ", model.bits, "."));
  }
  return format;
}

}  // namespace

std::vector<std::string> synthetic_shapes() {
  std::vector<std::string> names;
  names.reserve(kShapes.size());
  for (const LlamaShape& shape : kShapes) names.emplace_back(shape.name);
  return names;
}

Checkpoint synthetic_checkpoint(const SyntheticModel& model) {
  const auto* shape = std::ranges::find(kShapes, model.shape, &LlamaShape::name);
  if (shape == kShapes.end()) {
    throw ArgumentError(
        concat("The shape must be one of ", join(synthetic_shapes()), ", not ", quote(model.shape), "."));
  }
  const int layers = model.layers.value_or(shape->layers);
  if (layers < 1 || layers > kMaxLayers) {
    throw ArgumentError(concat("The layers must be from 1 to ", kMaxLayers, ", not ", layers, "."));
  }
  Generator generator{{}, parse_format(model)};
  generator.checkpoint.label = quote(model.shape);
  generator.checkpoint.config = Config::parse(
      concat(R"({"model_type": "llama", "rms_norm_eps": 1e-5, "rope_theta": 5e5, "max_position_embeddings": 131072)",
             R"(, "vocab_size": )", kVocabulary, R"(, "hidden_size": )", shape->hidden, R"(, "intermediate_size": )",
             shape->intermediate, R"(, "num_hidden_layers": )", layers, R"(, "num_attention_heads": )", shape->heads,
             R"(, "num_key_value_heads": )", shape->kv_heads, "}"),
      generator.checkpoint.label);
  // A random sign, mantissa and two exponent bits: sizes from 1/8 to 2.
  generator.add("model.embed_tokens.weight", DType::kF16, {kVocabulary, shape->hidden}, 0x8FFF, 0.125F);
  for (int index = 0; index < layers; ++index) generator.layer(concat("model.layers.", index, "."), *shape);
  generator.norm("model.norm", shape->hidden);
  generator.linear("lm_head", shape->hidden, kVocabulary, 2 * kHeadBits);
  return std::move(generator.checkpoint);
}

}  // namespace trelliq
