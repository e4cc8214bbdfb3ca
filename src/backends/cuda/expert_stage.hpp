#pragma once

// Experts take two stages: gate and up, with the routing; then down. A row uses its chosen experts and then the shared
// one. Widths are those of the widest expert.

#include "backends/cuda/stages.hpp"

namespace trelliq::cuda {

struct alignas(8) Route {
  int expert;
  float weight;
};

/// Uses of one expert, which lie together in ExpertStage::order.
struct ExpertTile {
  int expert;
  int first;
  int count;
};

enum ExpertMatrix : std::uint8_t { kExpertGate, kExpertUp, kExpertDown, kExpertMatrices };

struct ExpertStage {
  bool down;
  Activation activation;
  bool limited;  ///< Whether `limits` take the activation's place.
  GateLimits limits;
  Routing routing;
  Scoring scoring;
  const float* choice_bias;  ///< These two may be null.
  const float* gains;
  int uses;                      ///< For each row.
  const DeviceMatrix* matrices;  ///< [expert][ExpertMatrix], on the device.
  Feed feed;  ///< Their input; in the step kernel, is_one_load(). The second stage only counts its rows.
  Source router;
  Source shared_gate;  ///< Without parts if there is none.
  int shared_gate_channel;
  Source inner;  ///< A row is [use][gate, up][inner_blocks], each to be finished as its own matrix says.
  int inner_blocks;
  Source out;  ///< Finished. From the step kernel it has a part for each part of each use.

  // The step kernel only.
  int part_blocks;
  int parts;
  int slices[kStepRows];  // NOLINT(*-avoid-c-arrays): by the step's rows, the tasks that a part's outputs are cut into.

  // Tiled kernels only. A product's row is one matrix of one use: row * uses * matrices_in_stage() and so on.
  std::uint64_t encodings;  ///< Those of this stage's matrices, as their bit().
  Route* routes;            ///< [row][use]
  int tile_rows;
  int* order;  ///< Each row * uses + use, sorted by expert.
  ExpertTile* tiles;
  int* tile_count;
  std::uint16_t* input;  ///< fp16 [product's row][input_blocks()]
  float* row_scales;
  float* products;  ///< [product's row][output_blocks()]: for the first stage, `inner`.

  /// Whether choosing takes more than the logits' order, or weighing more than their softmax.
  [[nodiscard]] TRELLIQ_HOST_DEVICE bool rescores() const {
    return scoring.sigmoid || scoring.kept_groups < scoring.groups || choice_bias != nullptr;
  }

  [[nodiscard]] TRELLIQ_HOST_DEVICE int matrices_in_stage() const { return down ? 1 : 2; }
  [[nodiscard]] TRELLIQ_HOST_DEVICE int first_matrix() const { return down ? kExpertDown : kExpertGate; }
  [[nodiscard]] TRELLIQ_HOST_DEVICE int input_blocks() const { return down ? inner_blocks : feed.blocks; }
  [[nodiscard]] TRELLIQ_HOST_DEVICE int output_blocks() const { return down ? feed.blocks : inner_blocks; }
  /// The tiles that slices are made of. Down's are finished where they are computed, which takes whole blocks.
  [[nodiscard]] TRELLIQ_HOST_DEVICE int granule() const { return down ? kBlock / kTile : 1; }

  [[nodiscard]] TRELLIQ_HOST_DEVICE int tasks(int rows, int each) const {
    return rows * uses * matrices_in_stage() * parts * each;
  }

  [[nodiscard]] int most_tiles(int rows) const {
    const int all = rows * uses;
    return all < routing.experts ? all : all / tile_rows + routing.experts + 1;
  }
};

}  // namespace trelliq::cuda
