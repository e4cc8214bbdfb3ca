#include <algorithm>
#include <set>
#include <utility>

#include "core/text.hpp"
#include "models/program.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

class Lowering {
 public:
  Lowering(const ModelSpec& model, const Checkpoint& checkpoint) : model_(model), checkpoint_(checkpoint) {}

  Program run() && {
    const MatrixId table = embedding();
    BufferId x = builder_.embed(table);
    for (std::size_t index = 0; index < model_.layers.size(); ++index) {
      prefix_ = concat(model_.layer_prefix, index, ".");
      const LayerSpec& layer = model_.layers[index];
      if (layer.mixer) x = sublayer(*layer.mixer, x);
      if (layer.feed_forward) x = sublayer(*layer.feed_forward, x);
    }
    check_all_layer_weights_used();
    prefix_.clear();
    x = builder_.rms_norm(builder_.select_rows(x), norm(model_.final_norm, model_.hidden_size));
    // The EXL3 converter stores a head of its own even where the config says tied.
    const bool tied = model_.tied_head && !has_matrix(checkpoint_, model_.head);
    x = tied ? builder_.linear(x, table) : linear(model_.head, x, model_.hidden_size, model_.vocab_size);
    return std::move(builder_).finish(x);
  }

 private:
  MatrixId embedding() {
    if (const Tensor* quantized = checkpoint_.find(model_.embedding + ".trellis")) {
      throw CheckpointError(quantized->label() +
                            " is a quantized embedding, which is not supported. Use a "
                            "quantization of this model that keeps the embedding in 16 bits.");
    }
    const Tensor& table =
        checkpoint_.require_floats(model_.embedding + ".weight", {{model_.vocab_size, model_.hidden_size}});
    return builder_.add_matrix({model_.hidden_size, model_.vocab_size, table, std::nullopt, std::nullopt});
  }

  /// Weights that the config has no use for mean that it describes another model: more layers, or another family.
  void check_all_layer_weights_used() const {
    for (const auto& [name, tensor] : checkpoint_.tensors) {
      const bool weights = name.ends_with(".weight") || name.ends_with(".trellis");
      if (!weights || !name.starts_with(model_.layer_prefix) || used_.contains(name.substr(0, name.rfind('.'))))
        continue;
      throw CheckpointError(concat(tensor.label(), " has no place in the model that config.json describes: a ",
                                   model_.architecture, " with num_hidden_layers ", model_.layers.size(),
                                   ". Use the config.json that came with these weights."));
    }
  }

  const std::string& use(const std::string& module) { return *used_.insert(prefix_ + module).first; }

  NormWeights norm(const NormSpec& spec, int width) {
    const Tensor& weight = checkpoint_.require_floats(use(spec.tensor) + ".weight", {{width}});
    // Some downloaders make a file at its full size first, so one that was cut off ends in zeros.
    if (std::ranges::all_of(weight.floats(), [](float value) { return value == 0; })) {
      throw CheckpointError(weight.label() + " is all zeros, as after an unfinished download. Download it again.");
    }
    return {builder_.add_vector(weight), spec.eps};
  }

  BufferId linear(const std::string& name, BufferId in, int inputs, int outputs) {
    return builder_.linear(in, builder_.add_matrix(read_matrix(checkpoint_, use(name), inputs, outputs)));
  }

  template <class... Blocks>
  BufferId sublayer(const Sublayer<Blocks...>& spec, BufferId x) {
    const BufferId in = spec.norm ? builder_.rms_norm(x, norm(*spec.norm, model_.hidden_size)) : x;
    return builder_.add(x, std::visit([&](const auto& inner) { return block(inner, in); }, spec.block));
  }

  BufferId block(const AttentionSpec& spec, BufferId in) {
    const AttentionShape& shape = spec.shape;
    op::Attention attention{};
    attention.shape = shape;
    if (spec.rope) attention.rotations = builder_.rotations(*spec.rope);
    attention.q = linear(spec.q, in, model_.hidden_size, shape.heads * shape.head_dim);
    attention.k = linear(spec.k, in, model_.hidden_size, shape.kv_heads * shape.head_dim);
    attention.v = linear(spec.v, in, model_.hidden_size, shape.kv_heads * shape.head_dim);
    if (spec.q_norm) attention.q_norm = norm(*spec.q_norm, shape.head_dim);
    if (spec.k_norm) attention.k_norm = norm(*spec.k_norm, shape.head_dim);
    return linear(spec.o, builder_.attention(attention), shape.heads * shape.head_dim, model_.hidden_size);
  }

  BufferId block(const MlpSpec& spec, BufferId in) {
    const BufferId gate = linear(spec.gate, in, model_.hidden_size, spec.width);
    const BufferId up = linear(spec.up, in, model_.hidden_size, spec.width);
    return linear(spec.down, builder_.gate(gate, up, spec.activation), spec.width, model_.hidden_size);
  }

  const ModelSpec& model_;
  const Checkpoint& checkpoint_;
  ProgramBuilder builder_;
  std::string prefix_;
  std::set<std::string> used_;
};

}  // namespace

Program lower(const ModelSpec& model, const Checkpoint& checkpoint) { return Lowering(model, checkpoint).run(); }

}  // namespace trelliq
