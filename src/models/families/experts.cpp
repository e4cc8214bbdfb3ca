// The settings that families with experts share.

#include <algorithm>

#include "models/families/families.hpp"

namespace trelliq::families {
namespace {

const char* experts_key(const Config& config) {
  return config.has("num_local_experts") ? "num_local_experts" : "num_experts";
}

}  // namespace

ExpertsSpec read_experts(const Config& config, const ModelSpec& model, const ExpertDefaults& defaults) {
  ExpertsSpec spec;
  Routing& routing = spec.routing = defaults.routing;
  routing.experts = config.count(experts_key(config), kMaxExperts, routing.experts);
  routing.chosen = config.count("num_experts_per_tok", std::min(routing.experts, kMaxChosenExperts), routing.chosen);
  const auto& mlp = std::get<MlpSpec>(model.layers.front().feed_forward.value().block);
  spec.expert.activation = mlp.activation;
  spec.expert.width = defaults.width > 0 ? config.count("moe_intermediate_size", kMaxWidth, defaults.width) : mlp.width;
  if (defaults.shared_width > 0) {
    spec.shared_width = config.count("shared_expert_intermediate_size", kMaxWidth, defaults.shared_width);
  }
  return spec;
}

void use_experts(ModelSpec& model, const ExpertsSpec& experts) {
  for (LayerSpec& layer : model.layers) layer.feed_forward.value().block = experts;
  if (model.mtp) model.mtp->layer.feed_forward.value().block = experts;
}

void use_sparse_layers(ModelSpec& model, const Config& config, const ExpertDefaults& defaults) {
  if (config.find<int>(experts_key(config)) == 0) return;
  ExpertsSpec experts = read_experts(config, model, defaults);
  if (defaults.reads_norm_topk_prob)
    experts.routing.renormalize = config.get("norm_topk_prob", defaults.routing.renormalize);
  const auto dense = model.layers.front().feed_forward;
  use_experts(model, experts);
  const int step = config.count("decoder_sparse_step", kMaxLayers, 1);
  const auto listed = config.get<std::vector<int>>("mlp_only_layers", {});
  for (int i = 0; i < std::ssize(model.layers); ++i) {
    if ((i + 1) % step != 0 || std::ranges::count(listed, i) > 0) model.layers[i].feed_forward = dense;
  }
}

}  // namespace trelliq::families
