// The one pass of a vision tower. Products that share an input are adjacent, and each part is emitted as soon as it is
// computed, so that a backend can fuse them.

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/text.hpp"
#include "models/program.hpp"
#include "models/tower_spec.hpp"
#include "models/weight_reader.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

/// What comes before `module` in the names of its tensors. Publishers and each version of transformers nest a tower
/// differently, so it is looked for anywhere.
std::optional<std::string> find_prefix(const Checkpoint& checkpoint, const std::string& module) {
  const std::string dotted = module + ".";
  for (const auto& [name, tensor] : checkpoint.tensors) {
    const std::size_t at = name.find(dotted);
    if (at == 0 || (at != std::string::npos && name[at - 1] == '.')) return name.substr(0, at);
  }
  return std::nullopt;
}

class TowerLowering {
 public:
  TowerLowering(const TowerSpec& tower, const Checkpoint& checkpoint)
      : tower_(tower), checkpoint_(checkpoint), weights_(checkpoint, builder_) {}

  Program run(const std::string& root, const PixelScaling& scaling) && {
    const PatchLayout& layout = tower_.vision.patches;
    const BufferId pixels = builder_.pixels({layout.side, layout.frames, scaling.scale, scaling.shift, 0});
    if (tower_.rope) rotations_ = builder_.rotations(*tower_.rope);
    const bool videos = tower_.vision.video_token >= 0;
    const Shape kernel =
        videos ? Shape{kColors, layout.frames, layout.side, layout.side} : Shape{kColors, layout.side, layout.side};
    const MatrixId patches = weights_.convolution(root + tower_.patch_embedding, kernel, tower_.width);
    Rows x = steps(root, tower_.start, {builder_.linear(pixels, patches), tower_.width});
    for (int index = 0; index < tower_.blocks; ++index) {
      const bool windowed = layout.window > 0 && std::ranges::count(tower_.unwindowed, index) == 0;
      x = block(concat(root, tower_.block_prefix, index, "."), x, windowed);
      for (int part = 1; part < tower_.parts(); ++part) {
        const TowerTap& tap = tower_.taps[part - 1];
        if (tap.after_block == index) builder_.emit(steps(root, tap.steps, x).buffer, part);
      }
    }
    x = steps(root, tower_.end, x);
    if (!tower_.projector.empty()) {
      x = steps(concat(find_prefix(checkpoint_, tower_.projector).value_or(""), tower_.projector, "."),
                tower_.projection, x);
    }
    builder_.emit(x.buffer, 0);
    return std::move(builder_).finish_tower();
  }

 private:
  /// A buffer, and its width.
  struct Rows {
    BufferId buffer;
    int width;
  };

  Rows apply(const std::string& prefix, const step::Norm& spec, Rows x) {
    const NormWeights norm = weights_.norm(prefix, spec.norm, x.width);
    if (!spec.centered) return {builder_.rms_norm(x.buffer, norm), x.width};
    const VectorId bias = weights_.vector(prefix + spec.norm.tensor + ".bias", {{x.width}});
    return {builder_.layer_norm(x.buffer, norm, bias), x.width};
  }

  Rows apply(const std::string& prefix, const step::Positions& spec, Rows x) {
    const VectorId table =
        weights_.vector(prefix + spec.table + ".weight", {{std::int64_t{spec.side} * spec.side, x.width}});
    return {builder_.add_positions(x.buffer, table, spec.side), x.width};
  }

  Rows apply(const std::string& prefix, const step::Linear& spec, Rows x) {
    const std::string name = prefix + spec.name;
    const MatrixId matrix = spec.transposed ? weights_.transposed(name, x.width, spec.outputs)
                                            : weights_.matrix(name, x.width, spec.outputs);
    return {builder_.linear(x.buffer, matrix), spec.outputs};
  }

  Rows apply(const std::string& /*prefix*/, const step::Activate& spec, Rows x) {
    return {builder_.activate(x.buffer, spec.activation), x.width};
  }

  Rows apply(const std::string& /*prefix*/, const step::Join& spec, Rows x) {
    const int rows = tower_.vision.patches.merge * tower_.vision.patches.merge;
    return {builder_.join(x.buffer, rows, spec.as), spec.as == op::Join::As::kMean ? x.width : rows * x.width};
  }

  Rows steps(const std::string& prefix, const TowerSteps& list, Rows x) {
    for (const auto& each : list) x = std::visit([&](const auto& spec) { return apply(prefix, spec, x); }, each);
    return x;
  }

  BufferId linear(const std::string& name, Rows x, int outputs) {
    return apply("", step::Linear{name, outputs}, x).buffer;
  }

  /// The EXL3 converter splits a fused projection, and may leave the original behind.
  std::array<Slice, 3> project_heads(const std::string& prefix, Rows in) {
    const int width = in.width;
    const std::string fused = prefix + "qkv";
    if (!weights_.has(prefix + "q_proj") && weights_.has(fused)) {
      const BufferId all = linear(fused, in, 3 * width);
      return {Slice{all, 0}, Slice{all, width}, Slice{all, 2 * width}};
    }
    const auto project = [&](const char* name, int part) {
      return Slice{builder_.linear(in.buffer, weights_.split(prefix + name, fused, part, width))};
    };
    return {project("q_proj", 0), project("k_proj", 1), project("v_proj", 2)};
  }

  BufferId attention(const std::string& prefix, Rows in, bool windowed) {
    const auto [q, k, v] = project_heads(prefix, in);
    const float scale = 1 / std::sqrt(static_cast<float>(tower_.head_dim()));
    const BufferId mixed =
        builder_.patch_attention({q, k, v, rotations_, tower_.heads, tower_.head_dim(), scale, windowed, 0});
    return linear(prefix + tower_.block.attention_output, {mixed, in.width}, in.width);
  }

  BufferId mlp(const std::string& prefix, Rows in) {
    const MlpSpec& spec = tower_.block.mlp;
    std::optional<BufferId> gate;
    if (!spec.gate.empty()) gate = linear(prefix + spec.gate, in, spec.width);
    const BufferId up = linear(prefix + spec.up, in, spec.width);
    const BufferId inner = gate ? builder_.gate(*gate, up, spec.activation) : builder_.activate(up, spec.activation);
    return linear(prefix + spec.down, {inner, spec.width}, in.width);
  }

  Rows block(const std::string& prefix, Rows x, bool windowed) {
    const TowerBlockSpec& spec = tower_.block;
    x.buffer = builder_.add(x.buffer,
                            attention(prefix + spec.attention + ".", apply(prefix, spec.attention_norm, x), windowed));
    x.buffer = builder_.add(x.buffer, mlp(prefix, apply(prefix, spec.mlp_norm, x)));
    return x;
  }

  const TowerSpec& tower_;
  const Checkpoint& checkpoint_;
  ProgramBuilder builder_;
  WeightReader weights_;
  std::optional<BufferId> rotations_;
};

}  // namespace

Program lower_tower(const ModelSpec& model, const Checkpoint& checkpoint, const PixelScaling& scaling) {
  const std::string refusal = checkpoint.label + " takes only text";
  const char* advice = ". Leave images and videos out, or use a model that has one.";
  if (!model.tower_problem.empty()) {
    throw CheckpointError(concat(refusal, ", as its vision tower can't run. ", model.tower_problem));
  }
  if (!model.tower) throw CheckpointError(concat(refusal, ": a ", model.architecture, " has no vision tower", advice));
  const std::optional<std::string> root = find_prefix(checkpoint, model.tower->patch_embedding);
  if (!root) throw CheckpointError(concat(refusal, ": its weights include no vision tower", advice));
  try {
    return TowerLowering(*model.tower, checkpoint).run(*root, scaling);
  } catch (const CheckpointError& error) {
    throw CheckpointError(concat(refusal, ", as its vision tower can't run. ", error.what()));
  }
}

bool has_tower(const ModelSpec& model, const Checkpoint& checkpoint) {
  if (!model.tower) return false;
  try {
    lower_tower(model, checkpoint, {});
    return true;
  } catch (const CheckpointError&) {
    return false;
  }
}

}  // namespace trelliq
