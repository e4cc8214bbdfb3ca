#include "engine/media_layout.hpp"

#include <algorithm>
#include <climits>
#include <cstdint>

#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

/// The tokens that are placed together: a frame, or a whole video that has no text between its frames.
int block_tokens(const Media::State& media) {
  return media.frame_positions.empty() ? media.rows * media.columns : media.tokens();
}

void check_suits_model(std::span<const Media> media, const MediaRules& rules) {
  if (rules.shape.parts == 0) {
    throw ArgumentError("This model takes only text. Leave the media out, or load a model with a vision tower.");
  }
  for (std::size_t item = 0; item < media.size(); ++item) {
    const Media::State& state = media[item].state();
    if (state.shape != rules.shape) {
      throw ArgumentError(concat("Media ", item, " is from another model: its tokens are ", state.shape.parts, " x ",
                                 state.shape.width, " values, and this model takes ", rules.shape.parts, " x ",
                                 rules.shape.width, ". Encode it with this model."));
    }
    if (state.bidirectional && block_tokens(state) > rules.longest_span) {
      throw ArgumentError(concat("Media ", item, " is from another model: ", block_tokens(state),
                                 " of its tokens see each other, and this model allows ", rules.longest_span,
                                 ". Encode it with this model."));
    }
  }
}

/// The indices of the prompt's placeholders, which are as many as the media have tokens.
std::vector<int> find_placeholders(std::span<const TokenId> prompt, const std::string& prompt_name,
                                   std::span<const Media> media, std::vector<TokenId> ids) {
  std::int64_t tokens = 0;
  for (const Media& item : media) {
    tokens += item.state().tokens();
    if (std::ranges::count(ids, item.state().placeholder) == 0) ids.push_back(item.state().placeholder);
  }
  std::vector<int> indices;
  for (int index = 0; index < std::ssize(prompt); ++index) {
    if (std::ranges::count(ids, prompt[index]) > 0) indices.push_back(index);
  }
  if (std::ssize(indices) != tokens) {
    throw ArgumentError(concat("There are ", indices.size(), " placeholders in ", prompt_name, ", but its media have ",
                               tokens, " tokens. Give one placeholder for each token."));
  }
  return indices;
}

}  // namespace

MediaLayout::MediaLayout(std::span<const TokenId> prompt, const std::string& prompt_name, std::span<const Media> media,
                         const MediaRules& rules)
    : media_(media.begin(), media.end()) {
  if (media.empty()) return;
  check_suits_model(media, rules);
  find_runs(prompt, prompt_name, rules);
  for (int shift = 0; Run& run : runs_) {
    const Media::State& state = media_[run.item].state();
    int extent = run.end - run.first;
    if (state.grid_positions) {
      // Text goes on after the greatest position on any axis.
      const int duration = state.frame_positions.empty() ? 1 : std::ranges::max(state.frame_positions) + 1;
      extent = std::max({duration, state.rows, state.columns});
    }
    run.position = run.first + shift;
    run.next_position = run.position + extent;
    shift = run.next_position - run.end;
  }
}

void MediaLayout::find_runs(std::span<const TokenId> prompt, const std::string& prompt_name, const MediaRules& rules) {
  const std::vector<int> indices = find_placeholders(prompt, prompt_name, media_, rules.placeholders);
  auto next = indices.begin();
  for (int item = 0; item < std::ssize(media_); ++item) {
    const Media::State& state = media_[item].state();
    for (int token = 0; token < state.tokens(); ++token) {
      const int index = *next++;
      if (prompt[index] != state.placeholder) {
        throw ArgumentError(concat("Token ", index, " of ", prompt_name, " is the placeholder ", prompt[index],
                                   ", but media ", item, " comes next, and takes ", state.placeholder,
                                   ". Give the media in the order of their placeholders."));
      }
      const bool goes_on = token % block_tokens(state) != 0;
      if (goes_on && runs_.back().end == index) {
        ++runs_.back().end;
      } else if (goes_on && (state.grid_positions || state.bidirectional)) {
        throw ArgumentError(concat("Token ", runs_.back().end, " of ", prompt_name, " lies inside media ", item,
                                   ". Keep each run of its ", block_tokens(state), " placeholders together."));
      } else {
        runs_.push_back({index, index + 1, item, token});
      }
    }
  }
}

void MediaLayout::write_keys(std::span<TokenId> prompt, MediaKeys& keys) const {
  const std::vector<TokenId> of_items = keys.keys_of(media_);
  for (const Run& run : runs_) std::ranges::fill(prompt.subspan(run.first, run.end - run.first), of_items[run.item]);
}

const MediaLayout::Run* MediaLayout::run_before(int index) const {
  const auto after = std::ranges::upper_bound(runs_, index, {}, &Run::first);
  return after == runs_.begin() ? nullptr : &after[-1];
}

int MediaLayout::position_of(int index) const {
  const Run* run = run_before(index);
  return run == nullptr ? index : run->next_position + index - run->end;
}

void MediaLayout::place(Row& row, std::vector<const float*>& embeddings) const {
  const Run* run = run_before(row.index);
  if (run == nullptr || row.index >= run->end) {
    row.position = position_of(row.index);
    return;
  }
  const Media::State& state = media_[run->item].state();
  const int within = row.index - run->first;
  row.token = state.placeholder;
  row.ahead = state.bidirectional ? run->end - 1 - row.index : 0;
  row.embedding = static_cast<int>(embeddings.size());
  embeddings.push_back(state.values.data<float>() + std::int64_t{run->token + within} * state.shape.floats());
  if (!state.grid_positions) {
    row.position = run->position + within;
    return;
  }
  // The axes each count from the run's position, but a row gives the other two from the first.
  const int time = state.frame_positions.empty() ? 0 : state.frame_positions[within / (state.rows * state.columns)];
  row.position = run->position + time;
  row.down = within / state.columns % state.rows - time;
  row.across = within % state.columns - time;
}

MediaLayout::Span MediaLayout::span_at(int index) const {
  const Run* run = run_before(index);
  const bool inside = run != nullptr && index < run->end && media_[run->item].state().bidirectional;
  return inside ? Span{run->first, run->end} : Span{index, index};
}

int MediaLayout::next_span(int index) const {
  const auto is_span = [this](const Run& run) { return media_[run.item].state().bidirectional; };
  const auto run = std::find_if(std::ranges::lower_bound(runs_, index, {}, &Run::first), runs_.end(), is_span);
  return run == runs_.end() ? INT_MAX : run->first;
}

int common_prefix(std::span<const TokenId> one, std::span<const Media> its_media, std::span<const TokenId> other,
                  std::span<const Media> other_media) {
  const auto same_ids = static_cast<int>(std::ranges::mismatch(one, other).in1 - one.begin());
  if (its_media.empty() && other_media.empty()) return same_ids;
  std::size_t item = 0;
  for (int index = 0, taken = 0; index < same_ids; ++index) {
    const auto filler = [&](std::span<const Media> media) {
      return item < media.size() && media[item].state().placeholder == one[index] ? &media[item].state() : nullptr;
    };
    const Media::State* its = filler(its_media);
    const Media::State* others = filler(other_media);
    if (its == nullptr && others == nullptr) continue;
    if (its == nullptr || others == nullptr || its->digest != others->digest) return index;
    if (++taken == its->tokens()) {
      ++item;
      taken = 0;
    }
  }
  return same_ids;
}

}  // namespace trelliq
