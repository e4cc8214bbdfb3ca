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
    check_no_further_layer();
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

  void check_no_further_layer() const {
    const std::size_t layers = model_.layers.size();
    if (const Tensor* extra = checkpoint_.find_prefixed(concat(model_.layer_prefix, layers, "."))) {
      throw CheckpointError(concat(extra->label(), " lies beyond the ", layers, " layers that config.json has in ",
                                   "num_hidden_layers. Use the config.json that came with these weights."));
    }
  }

  NormWeights norm(const NormSpec& spec, int width) {
    return {builder_.add_vector(checkpoint_.require_floats(prefix_ + spec.tensor + ".weight", {{width}})), spec.eps};
  }

  BufferId linear(const std::string& name, BufferId in, int inputs, int outputs) {
    return builder_.linear(in, builder_.add_matrix(read_matrix(checkpoint_, prefix_ + name, inputs, outputs)));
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
};

}  // namespace

Program lower(const ModelSpec& model, const Checkpoint& checkpoint) { return Lowering(model, checkpoint).run(); }

}  // namespace trelliq
