#include "models/rope.hpp"

#include <algorithm>
#include <numbers>
#include <string>

#include "core/text.hpp"
#include "models/spec.hpp"

namespace trelliq {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

/// One scaling is applied to the plain frequencies that `rope` starts with.
struct Scaling {
  const Config& model;
  Config parameters;
  double theta;
  int max_positions;
  int usual_original_positions;
  RopeSpec rope = {};
  double extended_context = 0;

  [[nodiscard]] int original_positions() const {
    constexpr const char* kKey = "original_max_position_embeddings";
    return model.has(kKey) ? model.count(kKey, kMaxContext)
                           : parameters.count(kKey, kMaxContext, usual_original_positions);
  }

  [[nodiscard]] double factor_or_ratio() const {
    return parameters.positive("factor", static_cast<double>(max_positions) / original_positions());
  }

  /// Slows a pair by `factor`, in full if `share` is 1 or more and not at all if it is 0 or less.
  void slow(int pair, double factor, double share) {
    share = std::clamp(share, 0.0, 1.0);
    rope.frequencies[pair] = static_cast<float>(rope.frequencies[pair] * (share / factor + 1 - share));
  }

  void linear(double factor) {
    for (int pair = 0; pair < rope.pairs(); ++pair) slow(pair, factor, 1);
  }

  void proportional(double usual_share) {
    const double share =
        parameters.positive("partial_rotary_factor", model.positive("partial_rotary_factor", usual_share));
    std::fill(rope.frequencies.begin() + static_cast<int>(std::min(share, 1.0) * rope.pairs()), rope.frequencies.end(),
              0);
    linear(parameters.positive("factor", 1));
  }

  void dynamic() {
    const double factor = parameters.positive("factor");
    rope.stretch = {max_positions, static_cast<float>(factor)};
    extended_context = max_positions * factor;
  }

  void llama3() {
    const double factor = parameters.positive("factor");
    const double low = parameters.positive("low_freq_factor");
    const double high = parameters.positive("high_freq_factor");
    for (int pair = 0; pair < rope.pairs(); ++pair) {
      const double turns = original_positions() * double{rope.frequencies[pair]} / kTurn;
      slow(pair, factor, high > low ? (high - turns) / (high - low) : static_cast<double>(turns < low));
    }
  }

  void yarn() {
    const double factor = factor_or_ratio();
    const auto pair_that_turns = [&](const char* key, double fallback) {
      const double turns = parameters.get(key, 0.0) == 0 ? fallback : parameters.positive(key);
      return rope.pairs() * std::log(original_positions() / (turns * kTurn)) / std::log(theta);
    };
    const bool truncate = parameters.get("truncate", true);
    const double fast = pair_that_turns("beta_fast", 32);
    const double slowest = pair_that_turns("beta_slow", 1);
    const double first = std::max(truncate ? std::floor(fast) : fast, 0.0);
    const double last = std::min(truncate ? std::ceil(slowest) : slowest, 2.0 * rope.pairs() - 1);
    for (int pair = 0; pair < rope.pairs(); ++pair) {
      slow(pair, factor, (pair - first) / (last == first ? 0.001 : last - first));
    }
    const auto gain = [&](double weight) { return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1; };
    const double weight = parameters.get("mscale", 0.0);
    const double all_weight = parameters.get("mscale_all_dim", 0.0);
    const double amplitude = weight != 0 && all_weight != 0 ? gain(weight) / gain(all_weight) : gain(1);
    rope.amplitude = static_cast<float>(parameters.positive("attention_factor", amplitude));
    extended_context = original_positions() * factor;
  }

  void longrope() {
    const auto divided_by = [&](const char* key) {
      const auto factors = parameters.require<std::vector<double>>(key);
      if (std::ssize(factors) != rope.pairs() || std::ranges::min(factors) <= 0) {
        parameters.fail(key, concat("must have ", rope.pairs(), " numbers above 0, one for each pair of channels"));
      }
      std::vector<float> table = rope.frequencies;
      for (int pair = 0; pair < rope.pairs(); ++pair) table[pair] = static_cast<float>(table[pair] / factors[pair]);
      return table;
    };
    rope.long_frequencies = divided_by("long_factor");
    rope.frequencies = divided_by("short_factor");
    rope.stretch.trained_length = original_positions();
    const double factor = factor_or_ratio();
    const double amplitude = factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(original_positions()));
    rope.amplitude = static_cast<float>(parameters.positive("attention_factor", amplitude));
  }

  void apply(const std::string& type, const RopeDefaults& defaults) {
    if (type == "linear") return linear(parameters.positive("factor"));
    if (type == "proportional") return proportional(defaults.rotated_share.value_or(1));
    if (type == "dynamic") return dynamic();
    if (type == "llama3") return llama3();
    if (type == "yarn") return defaults.yarn_is_longrope ? longrope() : yarn();
    if (type == "longrope" || type == "su") return longrope();
    if (type == "default" || type == "mrope") return;
    parameters.fail("rope_type", concat("is ", quote(type), ", but must be default, linear, dynamic, yarn, longrope, ",
                                        "llama3 or proportional"));
  }
};

/// The section that says `key`. A `rope_scaling` that a user added needn't repeat the rest of `rope_parameters`.
Config section_with(const char* key, const Config& config, const Config& parameters) {
  if (parameters.has(key)) return parameters;
  return config.has(key) ? config : config.section("rope_parameters");
}

/// Users add `rope_scaling` to configs of either age, and transformers lets it win.
const char* parameters_key(const Config& config) {
  return config.section("rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
}

bool has_layer_types(const Config& parameters) {
  return parameters.has_section("full_attention") || parameters.has_section("sliding_attention");
}

/// `rope_scaling` is for full attention alone: a window never sees far.
Config parameters_of_type(const Config& config, const RopeDefaults& defaults) {
  const std::string_view layer_type = defaults.layer_type;
  const bool usual = !config.has("rope_parameters") && !defaults.parameters.empty();
  Config all = usual ? Config::parse(defaults.parameters, config.label()) : config.section("rope_parameters");
  const bool one_set = !all.empty() && !has_layer_types(all);
  if (one_set && !defaults.one_set_is_full) {
    config.fail("rope_parameters", "must have settings for full_attention and sliding_attention in this family");
  }
  Config scaling = config.section("rope_scaling");
  if (layer_type != "full_attention") return all.section(layer_type);
  if (scaling.empty()) return one_set ? all : all.section(layer_type);
  if (!scaling.has("rope_type") && !scaling.has("type")) scaling.fail("rope_type", "is missing");
  return scaling;
}

double read_theta(const Config& config, const Config& parameters, const RopeDefaults& defaults) {
  constexpr const char* kKey = "rope_theta";
  if (defaults.layer_type.empty()) return section_with(kKey, config, parameters).positive(kKey, defaults.theta);
  const Config own = parameters.has(kKey) ? parameters : config.section("rope_parameters").section(defaults.layer_type);
  return own.positive(kKey, config.positive(defaults.theta_key, defaults.theta));
}

int read_rotated_channels(const Config& config, const Config& parameters, const RopeDefaults& defaults, int head_dim) {
  constexpr const char* kKey = "partial_rotary_factor";
  const Config section = section_with(kKey, config, parameters);
  if (const char* key = defaults.channels_key; key != nullptr && !section.has(kKey)) {
    const int channels = config.count(key, head_dim, head_dim);
    if (channels % 2 != 0) config.fail(key, concat("must be even, not ", channels));
    return channels;
  }
  const double share = section.positive(kKey, defaults.rotated_share);
  const int channels = share <= 1 ? static_cast<int>(head_dim * share) : 0;
  if (channels == 0 || channels % 2 != 0) {
    section.fail(kKey, concat("is ", share, ", but must leave an even number of a head's ", head_dim, " channels"));
  }
  return channels;
}

std::vector<RopeAxis> read_axes(const Config& config, const Config& parameters, const RopeDefaults& defaults,
                                int pairs) {
  constexpr const char* kKey = "mrope_section";
  const Config section = section_with(kKey, config, parameters);
  const std::vector<int> sizes = section.get(kKey, defaults.sections);
  if (sizes.empty()) return {};
  if (sizes.size() != 3 || std::ranges::min(sizes) < 0 || std::ranges::max(sizes) > kMaxHeadDim) {
    section.fail(kKey, concat("must have 3 numbers from 0 to ", kMaxHeadDim));
  }
  const bool interleaved = defaults.sections.empty() ? section.get("mrope_interleaved", false) : defaults.interleaved;
  if (!interleaved && sizes[0] + sizes[1] + sizes[2] != pairs) {
    section.fail(kKey, concat("must add up to ", pairs, ", the pairs of channels that are rotated"));
  }
  std::vector<RopeAxis> axes(pairs);
  for (int pair = 0; pair < pairs; ++pair) {
    const int in_turn = pair / 3 < sizes[pair % 3] ? pair % 3 : 0;
    const int in_runs = int{pair >= sizes[0]} + int{pair >= sizes[0] + sizes[1]};
    axes[pair] = static_cast<RopeAxis>(interleaved ? in_turn : in_runs);
  }
  return axes;
}

}  // namespace

int stretch_variant(const std::vector<RopeSpec>& ropes, int prompt_tokens) {
  int variant = 0;
  for (const RopeSpec& rope : ropes) {
    if (prompt_tokens <= rope.stretch.trained_length) continue;
    if (rope.stretch.ntk_factor != 0) return static_cast<int>(ropes.size()) + prompt_tokens;
    if (rope.long_frequencies != rope.frequencies) ++variant;
  }
  return variant;
}

std::optional<int> restart_length(const std::vector<RopeSpec>& ropes) {
  for (const RopeSpec& rope : ropes) {
    if (rope.restarts && rope.long_frequencies != rope.frequencies) return rope.stretch.trained_length;
  }
  return std::nullopt;
}

Config rope_parameters(const Config& config, const RopeDefaults& defaults) {
  if (!defaults.layer_type.empty()) return parameters_of_type(config, defaults);
  const char* key = parameters_key(config);
  if (!config.has(key) && !defaults.parameters.empty()) return Config::parse(defaults.parameters, config.label());
  if (has_layer_types(config.section(key))) {
    config.fail(key, "has settings for each layer type, but this family has one set for all");
  }
  return config.section(key);
}

RopeSettings read_rope(const Config& config, const RopeDefaults& defaults, int head_dim, int max_positions) {
  const Config parameters = rope_parameters(config, defaults);
  const std::string type = parameters.get("rope_type", parameters.get<std::string>("type", "default"));
  // Proportional RoPE pairs the channels of the whole head, and stops some of the pairs.
  const int channels = defaults.rotated_share && type != "proportional"
                           ? read_rotated_channels(config, parameters, defaults, head_dim)
                           : head_dim;
  Scaling scaling{config, parameters, read_theta(config, parameters, defaults), max_positions,
                  defaults.original_positions > 0 ? defaults.original_positions : max_positions};
  RopeSpec& rope = scaling.rope;
  for (int pair = 0; pair < channels / 2; ++pair) {
    // In floats, as transformers has it: at long positions the last bit of a frequency shows.
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(channels);
    rope.frequencies.push_back(1 / std::pow(static_cast<float>(scaling.theta), exponent));
  }
  scaling.apply(type, defaults);
  rope.axes = read_axes(config, parameters, defaults, rope.pairs());
  if (rope.long_frequencies.empty()) rope.long_frequencies = rope.frequencies;

  const auto usable = [](float frequency) { return frequency >= 0 && frequency < 1e6; };
  if (!std::ranges::all_of(rope.frequencies, usable) || !std::ranges::all_of(rope.long_frequencies, usable)) {
    config.fail(parameters_key(config), "and 'rope_theta' give frequencies that are out of range");
  }
  const double context = std::clamp<double>(scaling.extended_context, max_positions, kMaxContext);
  return {rope, static_cast<int>(context)};
}

}  // namespace trelliq
