// The passes of a whole model. blocks.cpp writes the layers.

#include <utility>

#include "core/text.hpp"
#include "models/blocks.hpp"
#include "models/program.hpp"
#include "models/weight_reader.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

class Lowering {
 public:
  Lowering(const ModelSpec& model, const Checkpoint& checkpoint)
      : model_(model),
        weights_(checkpoint, builder_),
        root_(find_root()),
        table_(weights_.embedding(root_ + model.embedding, model.vocab_size, model.hidden_size)) {}

  Program plain() && {
    const BufferId result = logits(layers());
    Program program = std::move(builder_).finish(result);
    // Memory is planned and shared in pages, so they can't be empty, even where no layer has attention.
    if (program.cache_layers.empty()) program.cache_layers.push_back({1, 4});
    return program;
  }

  Program with_mtp() && {
    const BufferId x = layers();
    const HistoryId history = builder_.add_history(model_.hidden_size);
    // Apart from the norm before the head, so that the logits have the same bits with the layer as without.
    const BufferId state = norm(x, root_, model_.final_norm);
    const BufferId previous = builder_.recall(state, history);
    builder_.keep(state, history);
    const CacheId cache = mtp_layer().keys_only(model_.mtp->layer, mtp_input(previous));
    builder_.end_pass(logits(x));
    const BufferId result = draft(history, cache);
    return std::move(builder_).finish(result);
  }

  /// Throws unless all of the MTP layer is there.
  void check_mtp() && { draft(builder_.add_history(model_.hidden_size), std::nullopt); }

 private:
  [[nodiscard]] std::string find_root() const {
    for (const std::string& root : model_.roots) {
      if (weights_.has(root + model_.embedding)) return root;
    }
    return model_.roots.front();
  }

  BufferId norm(BufferId in, const std::string& prefix, const NormSpec& spec) {
    return builder_.rms_norm(in, weights_.norm(prefix, spec, model_.hidden_size));
  }

  BufferId layers() {
    const std::string prefix = root_ + model_.layer_prefix;
    BufferId x = builder_.embed(table_);
    for (std::size_t index = 0; index < model_.layers.size(); ++index) {
      x = LayerLowering(builder_, weights_, concat(prefix, index, "."), model_.hidden_size)
              .whole(model_.layers[index], x);
    }
    // Weights that the config has no use for mean that it describes another model: more layers, or another family.
    if (const Tensor* unused = weights_.find_unused(prefix)) {
      throw CheckpointError(concat(unused->label(), " has no place in the model that config.json describes: a ",
                                   model_.architecture, " with num_hidden_layers ", model_.layers.size(),
                                   ". Use the config.json that came with these weights."));
    }
    return x;
  }

  BufferId head(BufferId in) {
    // The EXL3 converter stores a head of its own even where the config says tied.
    const bool tied = model_.tied_head && !weights_.has(model_.head);
    return builder_.linear(in, tied ? table_ : weights_.matrix(model_.head, model_.hidden_size, model_.vocab_size));
  }

  BufferId logits(BufferId x) { return head(norm(builder_.select_rows(x), root_, model_.final_norm)); }

  LayerLowering mtp_layer() {
    return {builder_, weights_, model_.mtp->prefix + model_.mtp->layer_prefix, model_.hidden_size};
  }

  BufferId mtp_input(BufferId previous_state) {
    const MtpSpec& mtp = *model_.mtp;
    // Looking the token up again is cheaper than keeping its row through all the layers.
    const BufferId token = norm(builder_.embed(table_), mtp.prefix, mtp.embedding_norm);
    const BufferId both = builder_.concat(token, norm(previous_state, mtp.prefix, mtp.state_norm));
    return builder_.linear(both, weights_.matrix(mtp.prefix + mtp.fc, 2 * model_.hidden_size, model_.hidden_size));
  }

  BufferId draft(HistoryId history, std::optional<CacheId> cache) {
    const MtpSpec& mtp = *model_.mtp;
    const BufferId x = mtp_input(builder_.recall(std::nullopt, history));
    const BufferId state = norm(mtp_layer().whole(mtp.layer, x, cache), mtp.prefix, mtp.final_norm);
    builder_.keep(state, history);
    return head(builder_.select_rows(state));
  }

  const ModelSpec& model_;
  ProgramBuilder builder_;
  WeightReader weights_;
  std::string root_;
  MatrixId table_;
};

bool has_any_of_mtp(const ModelSpec& model, const Checkpoint& checkpoint) {
  return model.mtp && checkpoint.find_prefixed(model.mtp->prefix) != nullptr;
}

}  // namespace

Program lower(const ModelSpec& model, const Checkpoint& checkpoint, const LowerOptions& options) {
  if (!options.mtp) return Lowering(model, checkpoint).plain();
  if (!has_any_of_mtp(model, checkpoint)) {
    throw CheckpointError(
        concat(checkpoint.label, " has no MTP layer to draft with: ",
               model.mtp ? "its weights include no 'mtp' tensors" : "a " + model.architecture + " has none",
               ". Draft in another way, or use a checkpoint that has the layer."));
  }
  try {
    Lowering(model, checkpoint).check_mtp();
  } catch (const CheckpointError& error) {
    throw CheckpointError(concat("The MTP layer can't draft, though the model may run without it. ", error.what()));
  }
  return Lowering(model, checkpoint).with_mtp();
}

bool has_mtp(const ModelSpec& model, const Checkpoint& checkpoint) {
  if (!has_any_of_mtp(model, checkpoint)) return false;
  try {
    Lowering(model, checkpoint).check_mtp();
    return true;
  } catch (const CheckpointError&) {
    return false;  // The model runs without it, and lower() says what is wrong to whoever asks for it.
  }
}

}  // namespace trelliq
