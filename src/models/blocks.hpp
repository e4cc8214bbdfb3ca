#pragma once

#include <array>
#include <optional>
#include <string>
#include <utility>

#include "models/program.hpp"
#include "models/weight_reader.hpp"

namespace trelliq {

/// Writes the operations of one layer, whose tensors' names start with `prefix`.
class LayerLowering {
 public:
  LayerLowering(ProgramBuilder& builder, WeightReader& weights, std::string prefix, int hidden_size)
      : builder_(builder), weights_(weights), prefix_(std::move(prefix)), hidden_size_(hidden_size) {}

  /// Returns the residual after the layer. Attention uses `cache` if given, and else one of its own.
  BufferId whole(const LayerSpec& layer, BufferId x, std::optional<CacheId> cache = {});
  /// Only fills the cache of a layer with attention.
  CacheId keys_only(const LayerSpec& layer, BufferId x);

 private:
  template <class... Blocks>
  BufferId sublayer(const Sublayer<Blocks...>& spec, BufferId x);
  BufferId block(const AttentionSpec& spec, BufferId in);
  BufferId block(const DeltaNetSpec& spec, BufferId in);
  BufferId block(const MlpSpec& spec, BufferId in);
  BufferId block(const ExpertsSpec& spec, BufferId in);

  template <class Operation>
  void project_keys(const AttentionSpec& spec, BufferId in, Operation& operation);
  void project_by_kind(const DeltaNetSpec& spec, BufferId in, op::DeltaNet& net);
  void project_by_key_head(const DeltaNetSpec& spec, BufferId in, op::DeltaNet& net);
  std::array<Slice, 2> project_both(const std::array<std::string, 2>& names, BufferId in, std::array<int, 2> outputs);
  BufferId normed(const std::optional<NormSpec>& norm, BufferId x);
  BufferId linear(const std::string& name, BufferId in, int inputs, int outputs);

  ProgramBuilder& builder_;
  WeightReader& weights_;
  std::string prefix_;
  int hidden_size_;
  std::optional<CacheId> cache_;
};

}  // namespace trelliq
