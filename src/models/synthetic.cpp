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

struct ModelShape {
  std::string_view name;
  int vocabulary;
  int hidden;
  int layers;
  int heads;
  int kv_heads;
  int head_dim;
  int intermediate;
  std::string_view rest;  // Of its config. What that leaves out is as the family has it by default.
};

constexpr std::string_view kLlama =
    R"("model_type": "llama", "rms_norm_eps": 1e-5, "rope_theta": 5e5, "max_position_embeddings": 131072)";

constexpr std::array kShapes = {
    ModelShape{"llama-1b", 128256, 2048, 16, 32, 8, 64, 8192, kLlama},
    ModelShape{"llama-8b", 128256, 4096, 32, 32, 8, 128, 14336, kLlama},
    ModelShape{"llama-70b", 128256, 8192, 80, 64, 8, 128, 28672, kLlama},
    ModelShape{"qwen3.5-27b", 248320, 5120, 64, 24, 4, 256, 17408,
               R"("model_type": "qwen3_5_text", "rope_theta": 1e7, "max_position_embeddings": 262144,
                  "linear_num_value_heads": 48)"},
    ModelShape{"qwen3.5-35b-a3b", 248320, 2048, 40, 16, 2, 256, 512,
               R"("model_type": "qwen3_5_moe_text", "rope_theta": 1e7, "max_position_embeddings": 262144)"},
    ModelShape{"gemma3-27b", 262208, 5376, 62, 32, 16, 128, 21504,
               R"("model_type": "gemma3_text", "sliding_window": 1024, "query_pre_attn_scalar": 168,
                  "rope_scaling": {"rope_type": "linear", "factor": 8})"},
    ModelShape{"mistral-small-24b", 131072, 5120, 40, 32, 8, 128, 32768,
               R"("model_type": "mistral", "rms_norm_eps": 1e-5, "rope_theta": 1e9, "sliding_window": null)"},
    ModelShape{"glm-4.5-air", 151552, 4096, 46, 96, 8, 128, 10944, R"("model_type": "glm4_moe", "rope_theta": 1e6)"},
    ModelShape{"glm-4.7-flash", 154880, 2048, 47, 20, 20, 64, 10240, R"("model_type": "glm4_moe_lite")"},
    ModelShape{"glm-5", 154880, 6144, 78, 64, 64, 64, 12288, R"("model_type": "glm_moe_dsa")"},
    ModelShape{"gemma4-26b-a4b", 262144, 2816, 30, 16, 8, 256, 2112,
               R"("model_type": "gemma4_text", "sliding_window": 1024, "final_logit_softcapping": 30,
                  "hidden_size_per_layer_input": 0, "attention_k_eq_v": true, "num_global_key_value_heads": 2,
                  "enable_moe_block": true, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704)"},
    ModelShape{"gpt-oss-20b", 201088, 2880, 24, 64, 8, 64, 2880,
               R"("model_type": "gpt_oss", "num_local_experts": 32)"}};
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

std::string config_text(const ModelShape& shape, int layers) {
  return concat("{", shape.rest, R"(, "vocab_size": )", shape.vocabulary, R"(, "hidden_size": )", shape.hidden,
                R"(, "intermediate_size": )", shape.intermediate, R"(, "num_hidden_layers": )", layers,
                R"(, "num_attention_heads": )", shape.heads, R"(, "num_key_value_heads": )", shape.kv_heads,
                R"(, "head_dim": )", shape.head_dim, "}");
}

/// Adds the tensors that a spec asks for. Every product keeps its input's scale.
class Generator {
 public:
  Generator(TensorMap& tensors, exl3::Format format, int hidden)
      : tensors_(tensors), format_(format), hidden_(hidden) {}

  void model(const ModelSpec& spec) {
    const std::string& root = spec.roots.front();
    // A random sign, mantissa and two exponent bits: sizes from 1/8 to 2.
    add(root + spec.embedding + ".weight", DType::kF16, {spec.vocab_size, hidden_}, 0x8FFF, 0.125F);
    for (std::size_t i = 0; i < spec.layers.size(); ++i) layer(layer_prefix(spec, root, i), spec.layers[i]);
    norm(root, spec.final_norm, hidden_);
    linear(spec.head, hidden_, spec.vocab_size, 2 * kHeadBits);
    if (!spec.mtp) return;
    const MtpSpec& mtp = *spec.mtp;
    for (const NormSpec& each : {mtp.embedding_norm, mtp.state_norm, mtp.final_norm}) norm(mtp.prefix, each, hidden_);
    linear(mtp.prefix + mtp.fc, 2 * hidden_, hidden_);
    layer(mtp.prefix + mtp.layer_prefix, mtp.layer);
  }

 private:
  static constexpr std::uint16_t kSign = 0x8000;

  static float inverse_root(int count) { return 1 / std::sqrt(static_cast<float>(count)); }

  void add(const std::string& name, DType dtype, const Shape& shape, std::uint16_t varying, float fixed) {
    const std::uint64_t seed = mix_bits(tensors_.size());
    tensors_[name] = {name, dtype, shape, std::make_shared<NoiseStorage>(seed, varying, float_to_half(fixed))};
  }

  void norm(const std::string& prefix, const std::optional<NormSpec>& spec, int width, float weight = 1) {
    if (spec) add(prefix + spec->tensor + ".weight", DType::kF16, {width}, 0, spec->plus_one ? weight - 1 : weight);
  }

  void plain(const std::string& name, int inputs, int outputs) {
    add(name + ".weight", DType::kF16, {outputs, inputs}, kSign, inverse_root(inputs));
  }

  void linear(const std::string& name, int inputs, int outputs, int half_bits = 0) {
    inputs = round_up(inputs, exl3::kBlock);
    outputs = round_up(outputs, exl3::kBlock);
    const int words = 8 * (half_bits != 0 ? half_bits : format_.half_bits);
    add(name + ".trellis", DType::kI16, {inputs / exl3::kTile, outputs / exl3::kTile, words}, 0xFFFF, 0);
    add(name + ".suh", DType::kF16, {inputs}, kSign, inverse_root(inputs));
    add(name + ".svh", DType::kF16, {outputs}, kSign, 1);
    if (format_.codebook == exl3::Codebook::k3Inst) return;
    add((name + ".").append(exl3::kCodebookNames.at(static_cast<int>(format_.codebook))), DType::kI32, {}, 0, 0);
  }

  void block(const std::string& prefix, const AttentionSpec& spec) {
    const AttentionShape& shape = spec.shape;
    linear(prefix + spec.q, hidden_, (spec.gated ? 2 : 1) * shape.heads * shape.head_dim);
    linear(prefix + spec.k, hidden_, shape.kv_heads * shape.head_dim);
    if (spec.v != spec.k) linear(prefix + spec.v, hidden_, shape.kv_heads * shape.head_dim);
    linear(prefix + spec.o, shape.heads * shape.head_dim, hidden_);
    // Some families leave the scores' scale to this norm.
    norm(prefix, spec.q_norm, shape.head_dim, inverse_root(shape.head_dim) / shape.scale);
    norm(prefix, spec.k_norm, shape.head_dim);
    if (!spec.sinks.empty()) add(prefix + spec.sinks, DType::kF16, {shape.heads}, kSign, 1);
  }

  void block(const std::string& prefix, const LatentAttentionSpec& spec) {
    const LatentShape& shape = spec.shape;
    const std::string module = prefix + "self_attn.";
    linear(module + "q_a_proj", hidden_, spec.query_rank);
    norm(module, NormSpec{"q_a_layernorm"}, spec.query_rank);
    linear(module + "q_b_proj", spec.query_rank, shape.heads * shape.query_dim());
    linear(module + "kv_a_proj_with_mqa", hidden_, shape.cached_dim());
    norm(module, NormSpec{"kv_a_layernorm"}, shape.rank);
    plain(module + "kv_b_proj", shape.rank, shape.heads * (shape.plain_dim + shape.value_dim));
    linear(module + "o_proj", shape.heads * shape.value_dim, hidden_);
    if (!spec.indexer) return;
    const IndexShape& index = *spec.indexer;
    linear(module + "indexer.wq_b", spec.query_rank, index.heads * index.head_dim);
    plain(module + "indexer.wk", hidden_, index.head_dim);
    plain(module + "indexer.weights_proj", hidden_, index.heads);
    norm(module, NormSpec{"indexer.k_norm"}, index.head_dim);
    add(module + "indexer.k_norm.bias", DType::kF16, {index.head_dim}, 0, 0);
  }

  void block(const std::string& prefix, const DeltaNetSpec& spec) {
    const DeltaShape& shape = spec.shape;
    const std::string net = prefix + spec.module + ".";
    linear(net + "in_proj_qkv", hidden_, shape.channels());
    linear(net + "in_proj_z", hidden_, shape.value_heads * shape.value_dim);
    linear(net + "out_proj", shape.value_heads * shape.value_dim, hidden_);
    plain(net + "in_proj_b", hidden_, shape.value_heads);
    plain(net + "in_proj_a", hidden_, shape.value_heads);
    add(net + "conv1d.weight", DType::kF16, {shape.channels(), 1, shape.conv_width}, kSign,
        inverse_root(shape.conv_width));
    add(net + "A_log", DType::kF16, {shape.value_heads}, 0, -2);
    add(net + "dt_bias", DType::kF16, {shape.value_heads}, 0, 0);
    norm(net, NormSpec{"norm"}, shape.value_dim);
  }

  void block(const std::string& prefix, const MlpSpec& spec) {
    linear(prefix + spec.gate, hidden_, spec.width);
    linear(prefix + spec.up, hidden_, spec.width);
    linear(prefix + spec.down, spec.width, hidden_);
  }

  void block(const std::string& prefix, const ExpertsSpec& spec) {
    const std::string module = prefix + spec.modules.front();
    plain(module + spec.router, hidden_, spec.routing.experts);
    for (int e = 0; e < spec.routing.experts; ++e) block(concat(module, "experts.", e, "."), spec.expert);
    if (spec.choice_bias != Presence::kAbsent) {
      add(module + "gate.e_score_correction_bias", DType::kF16, {spec.routing.experts}, kSign, 0.01F);
    }
    if (!spec.gains.empty()) add(module + spec.gains, DType::kF16, {spec.routing.experts}, 0, 1);
    if (!spec.shared_gate.empty()) plain(module + spec.shared_gate, hidden_, 1);
    MlpSpec shared = spec.expert;
    shared.width = spec.shared_width;
    if (shared.width > 0) block(module + spec.shared + ".", shared);
  }

  void block(const std::string& prefix, const MlpAndExpertsSpec& spec) {
    block(prefix, spec.mlp);
    block(prefix, spec.experts);
    for (const NormSpec& each : {spec.mlp_norm, spec.mlp_output_norm, spec.experts_norm, spec.experts_output_norm})
      norm(prefix, each, hidden_);
    norm(prefix, spec.router_norm, hidden_, 1 / spec.router_norm.gain);
  }

  void block(const std::string& /*prefix*/, const auto& /*spec*/) { throw Error("No shape has such a block."); }

  void layer(const std::string& prefix, const LayerSpec& spec) {
    const auto sublayer = [&](const auto& part) {
      norm(prefix, part.norm, hidden_);
      std::visit([&](const auto& inner) { this->block(prefix, inner); }, part.block);
      norm(prefix, part.output_norm, hidden_);
    };
    sublayer(spec.mixer.value());
    sublayer(spec.feed_forward.value());
    if (!spec.scale.empty()) add(prefix + spec.scale, DType::kF16, {1}, 0, 0.75F);
  }

  TensorMap& tensors_;
  exl3::Format format_;
  int hidden_;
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
  for (const ModelShape& shape : kShapes) names.emplace_back(shape.name);
  return names;
}

Checkpoint synthetic_checkpoint(const SyntheticModel& model) {
  const auto* shape = std::ranges::find(kShapes, model.shape, &ModelShape::name);
  if (shape == kShapes.end()) {
    throw ArgumentError(
        concat("The shape must be one of ", join(synthetic_shapes()), ", not ", quote(model.shape), "."));
  }
  const int layers = model.layers.value_or(shape->layers);
  if (layers < 1 || layers > kMaxLayers) {
    throw ArgumentError(concat("The layers must be from 1 to ", kMaxLayers, ", not ", layers, "."));
  }
  const exl3::Format format = parse_format(model);
  Checkpoint checkpoint;
  checkpoint.label = quote(model.shape);
  checkpoint.config = Config::parse(config_text(*shape, layers), checkpoint.label);
  Generator(checkpoint.tensors, format, shape->hidden).model(read_model_spec(checkpoint.config));
  return checkpoint;
}

}  // namespace trelliq
