// Products that share an input are written one after another, and are at most three, so that a backend can fuse them.

#include "models/blocks.hpp"

#include <algorithm>

namespace trelliq {

BufferId LayerLowering::linear(const std::string& name, BufferId in, int inputs, int outputs) {
  return builder_.linear(in, weights_.matrix(prefix_ + name, inputs, outputs));
}

BufferId LayerLowering::normed(const std::optional<NormSpec>& norm, BufferId x) {
  return norm ? builder_.rms_norm(x, weights_.norm(prefix_, *norm, hidden_size_)) : x;
}

/// Two small projections, as one product if they can be stacked.
std::array<Slice, 2> LayerLowering::project_both(const std::array<std::string, 2>& names, BufferId in,
                                                 std::array<int, 2> outputs) {
  if (const auto both = weights_.stacked({prefix_ + names[0], prefix_ + names[1]}, hidden_size_, outputs)) {
    const BufferId out = builder_.linear(in, *both);
    return {Slice{out}, Slice{out, outputs[0]}};
  }
  return {Slice{linear(names[0], in, hidden_size_, outputs[0])}, Slice{linear(names[1], in, hidden_size_, outputs[1])}};
}

template <class Operation>
void LayerLowering::project_keys(const AttentionSpec& spec, BufferId in, Operation& operation) {
  const AttentionShape& shape = operation.shape = spec.shape;
  operation.k = linear(spec.k, in, hidden_size_, shape.kv_heads * shape.head_dim);
  operation.v = linear(spec.v, in, hidden_size_, shape.kv_heads * shape.head_dim);
  if (spec.k_norm) operation.k_norm = weights_.norm(prefix_, *spec.k_norm, shape.head_dim);
}

BufferId LayerLowering::block(const AttentionSpec& spec, BufferId in) {
  const int width = spec.shape.heads * spec.shape.head_dim;
  op::Attention attention{};
  attention.gated = spec.gated;
  attention.growth = spec.growth;
  if (spec.rope) attention.rotations = builder_.rotations(*spec.rope);
  attention.q = linear(spec.q, in, hidden_size_, spec.gated ? 2 * width : width);
  if (spec.q_norm) attention.q_norm = weights_.norm(prefix_, *spec.q_norm, spec.shape.head_dim);
  project_keys(spec, in, attention);
  return linear(spec.o, builder_.attention(attention, cache_), width, hidden_size_);
}

void LayerLowering::project_by_kind(const DeltaNetSpec& spec, BufferId in, op::DeltaNet& net) {
  const DeltaShape& shape = spec.shape;
  const int keys = shape.key_heads * shape.key_dim;
  const int values = shape.group() * shape.value_dim;
  const BufferId qkv = linear(spec.module + ".in_proj_qkv", in, hidden_size_, shape.channels());
  net.q = {qkv, 0, shape.key_dim};
  net.k = {qkv, keys, shape.key_dim};
  net.v = {qkv, 2 * keys, values};
  net.z = {linear(spec.module + ".in_proj_z", in, hidden_size_, shape.key_heads * values), 0, values};
  const auto [b, a] = project_both({spec.module + ".in_proj_b", spec.module + ".in_proj_a"}, in,
                                   {shape.value_heads, shape.value_heads});
  net.b = {b.buffer, b.offset, shape.group()};
  net.a = {a.buffer, a.offset, shape.group()};
}

void LayerLowering::project_by_key_head(const DeltaNetSpec& spec, BufferId in, op::DeltaNet& net) {
  const DeltaShape& shape = spec.shape;
  const int values = shape.group() * shape.value_dim;
  const int stride = 2 * (shape.key_dim + values);
  const BufferId qkvz = linear(spec.module + ".in_proj_qkvz", in, hidden_size_, shape.key_heads * stride);
  net.q = {qkvz, 0, stride};
  net.k = {qkvz, shape.key_dim, stride};
  net.v = {qkvz, 2 * shape.key_dim, stride};
  net.z = {qkvz, 2 * shape.key_dim + values, stride};
  const BufferId ba = linear(spec.module + ".in_proj_ba", in, hidden_size_, 2 * shape.value_heads);
  net.b = {ba, 0, 2 * shape.group()};
  net.a = {ba, shape.group(), 2 * shape.group()};
}

BufferId LayerLowering::block(const DeltaNetSpec& spec, BufferId in) {
  op::DeltaNet net{};
  const DeltaShape& shape = net.shape = spec.shape;
  spec.by_key_head ? project_by_key_head(spec, in, net) : project_by_kind(spec, in, net);
  const std::string prefix = prefix_ + spec.module + ".";
  net.conv = weights_.vector(prefix + "conv1d.weight",
                             {{shape.channels(), 1, shape.conv_width}, {shape.channels(), shape.conv_width}});
  net.a_log = weights_.vector(prefix + "A_log", {{shape.value_heads}});
  net.dt_bias = weights_.vector(prefix + "dt_bias", {{shape.value_heads}});
  net.norm = weights_.norm(prefix, {"norm", spec.eps}, shape.value_dim);
  return linear(spec.module + ".out_proj", builder_.delta_net(net), shape.value_heads * shape.value_dim, hidden_size_);
}

BufferId LayerLowering::block(const MlpSpec& spec, BufferId in) {
  const BufferId gate = linear(spec.gate, in, hidden_size_, spec.width);
  const BufferId up = linear(spec.up, in, hidden_size_, spec.width);
  return linear(spec.down, builder_.gate(gate, up, spec.activation), spec.width, hidden_size_);
}

BufferId LayerLowering::block(const ExpertsSpec& spec, BufferId in) {
  const auto stored =
      std::ranges::find_if(spec.modules, [&](const auto& name) { return weights_.has(prefix_ + name); });
  const std::string& name = stored != spec.modules.end() ? *stored : spec.modules.front();
  op::Experts experts{};
  experts.in = in;
  experts.routing = spec.routing;
  experts.activation = spec.expert.activation;
  experts.shared = spec.shared_width > 0;
  if (experts.shared) {
    const auto [router, gate] =
        project_both({name + ".gate", name + ".shared_expert_gate"}, in, {spec.routing.experts, 1});
    experts.router = router.buffer;
    experts.shared_gate = gate;
  } else {
    experts.router = linear(name + ".gate", in, hidden_size_, spec.routing.experts);
  }
  experts.first_matrix = weights_.experts(prefix_ + name, spec, hidden_size_);
  return builder_.experts(experts);
}

template <class... Blocks>
BufferId LayerLowering::sublayer(const Sublayer<Blocks...>& spec, BufferId x) {
  const BufferId in = normed(spec.norm, x);
  const BufferId out = std::visit([&](const auto& inner) { return block(inner, in); }, spec.block);
  return builder_.add(x, normed(spec.output_norm, out));
}

BufferId LayerLowering::whole(const LayerSpec& layer, BufferId x, std::optional<CacheId> cache) {
  cache_ = cache;
  if (layer.mixer) x = sublayer(*layer.mixer, x);
  return layer.feed_forward ? sublayer(*layer.feed_forward, x) : x;
}

CacheId LayerLowering::keys_only(const LayerSpec& layer, BufferId x) {
  const AttentionSpec& spec = layer.attention();
  const BufferId in = normed(layer.mixer->norm, x);
  op::CacheKeys keys{};
  if (spec.rope) keys.rotations = builder_.rotations(*spec.rope);
  project_keys(spec, in, keys);
  return builder_.cache_keys(keys);
}

}  // namespace trelliq
