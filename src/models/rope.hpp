#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "checkpoint/config.hpp"
#include "core/math.hpp"

namespace trelliq {

/// How frequencies change once a sequence outgrows `trained_length`. As in transformers' generate, a token is rotated
/// for the length the sequence has when it is computed, and cached keys stay as they are unless it restarts.
struct RopeStretch {
  int trained_length = 0;
  float ntk_factor = 0;  ///< Dynamic NTK scaling; 0 if unused.

  bool operator==(const RopeStretch&) const = default;
};

/// Which of a token's positions turns a pair. They differ only in images.
enum class RopeAxis : std::uint8_t { kTime, kDown, kAcross };

/// Pair i of a head, the two channels that its Pairing says, turns by position * frequency. Channels beyond the pairs
/// stay.
struct RopeSpec {
  std::vector<float> frequencies;
  std::vector<float> long_frequencies;  ///< Past the trained length. They differ only in longrope.
  RopeStretch stretch;
  float amplitude = 1;
  std::vector<RopeAxis> axes;  ///< For each pair, or empty if all are kTime.
  bool restarts = false;  ///< Whether a sequence that outgrows the trained length is computed again, from its start.

  [[nodiscard]] RopeAxis axis(int pair) const { return axes.empty() ? RopeAxis::kTime : axes[pair]; }
  [[nodiscard]] int pairs() const { return static_cast<int>(frequencies.size()); }
  bool operator==(const RopeSpec&) const = default;
};

/// A pair's frequency in a sequence of `length` tokens, given its entries in the two tables.
TRELLIQ_HOST_DEVICE inline float rope_frequency(float frequency, float long_frequency, RopeStretch stretch, int length,
                                                int pair, int pairs) {
  if (length <= stretch.trained_length) return frequency;
  if (stretch.ntk_factor == 0 || pair == 0) return long_frequency;
  const float growth = static_cast<float>(length) / static_cast<float>(stretch.trained_length);
  const float base_ratio = stretch.ntk_factor * (growth - 1) + 1;
  return frequency * exp2f(-log2f(base_ratio) * static_cast<float>(pair) / static_cast<float>(pairs - 1));
}

/// Prompts of two lengths rotate the tokens they share alike only if this is the same for both.
int stretch_variant(const std::vector<RopeSpec>& ropes, int prompt_tokens);

/// The length beyond which a sequence restarts, if there is one.
std::optional<int> restart_length(const std::vector<RopeSpec>& ropes);

struct RopeSettings {
  RopeSpec rope;
  int max_context = 0;  ///< `max_positions`, or more if the scaling extends it.
};

/// What absent keys mean in a family.
struct RopeDefaults {
  double theta = 1e4;
  std::optional<double> rotated_share = {};  ///< Unset if the family ignores `partial_rotary_factor`.
  const char* channels_key = nullptr;        ///< What gives the number of rotated channels, if no share is given.
  std::vector<int> sections = {};            ///< For `mrope_section`. A family that gives them also fixes their order.
  bool interleaved = true;
  std::string_view parameters = {};  ///< The JSON that stands for `rope_parameters`.
  int original_positions = 0;        ///< 0: as many as it has now.
  bool yarn_is_longrope = false;
  std::string_view layer_type = {};      ///< Whose settings to read, in a family that has them for each type.
  bool one_set_is_full = false;          ///< Whether it may also have one set, which is then for full attention.
  const char* theta_key = "rope_theta";  ///< Outside `rope_parameters`.
};

/// The section that holds the scaling's settings.
Config rope_parameters(const Config& config, const RopeDefaults& defaults);

/// Reads either spelling, `rope_parameters` or `rope_theta` with `rope_scaling`.
RopeSettings read_rope(const Config& config, const RopeDefaults& defaults, int head_dim, int max_positions);

}  // namespace trelliq
