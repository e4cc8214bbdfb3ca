#pragma once

#include <span>
#include <string_view>

#include "models/spec.hpp"

namespace trelliq {

/// What the tests compare a family's logits with.
enum class Oracle : std::uint8_t {
  kFixture,       ///< transformers, also on a model from ExLlamaV3's converter.
  kTransformers,  ///< Its own class there.
  kRelative,      ///< The class of a family with the same maths.
  kReference,     ///< A plain reference of ours.
};

struct Family {
  std::string_view architecture;
  std::string_view model_type;
  ModelSpec (*read)(const Config&);
  Oracle oracle;
  std::string_view differences;  ///< From Llama, for the table in the docs.
  TowerSpec (*read_tower)(const Config&, const ModelSpec&) = nullptr;
};

std::span<const Family> all_families();

}  // namespace trelliq
