#include "models/families/families.hpp"

namespace trelliq::families {

ModelSpec mixtral(const Config& config) {
  ModelSpec model = llama_with(config, {.max_positions = 131072, .kv_heads = 8, .eps = 1e-5, .rope = {.theta = 1e6}});
  if (config.has("sliding_window")) apply_sliding_window(model, config, 0);
  ExpertsSpec experts = read_experts(config, model, {.routing = {8, 2}});
  experts.modules = {"block_sparse_moe", "mlp"};
  experts.expert.gate = "w1";
  experts.expert.up = "w3";
  experts.expert.down = "w2";
  use_experts(model, experts);
  return model;
}

}  // namespace trelliq::families
