#include "api/memory_plan.hpp"

#include <algorithm>

#include "core/host_memory.hpp"
#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

static_assert(kMaxSequences == kMaxOutputs);

/// For spilled pages, and as much again for snapshots.
constexpr std::int64_t kUsualHostBytes = 4096 * kMiB;
/// Each request is compared with them all.
constexpr std::int64_t kMostSnapshots = 256;
constexpr std::int64_t kUsualCpuSequences = 16;
constexpr std::int64_t kUsualGpuSequences = 64;

bool on_cpu(const Model::State& model) { return model.backend->name() == "cpu"; }

void check_sizes(const CacheOptions& options) {
  const int least = options.context.value_or(1);
  if (least < 1) throw ArgumentError(concat("The context must be at least 1 token, not ", least, "."));
  if (options.tokens && *options.tokens < least) {
    throw ArgumentError(concat("cache_tokens must be at least the context, ", least, ", not ", *options.tokens, "."));
  }
  if (const int most = options.max_sequences.value_or(1); most < 1 || most > kMaxOutputs) {
    throw ArgumentError(concat("max_sequences must be from 1 to ", kMaxOutputs, ", not ", most, "."));
  }
}

/// A fifth of the usable memory, or less if the pages that were asked for need it.
int usual_slots(const Model::State& model, std::int64_t usable, std::int64_t wanted_page_bytes) {
  if (model.state_bytes() == 0) return kMaxOutputs;
  const std::int64_t fitting = std::min(usable / 5, usable - wanted_page_bytes) / model.state_bytes();
  return static_cast<int>(
      std::clamp<std::int64_t>(fitting, 1, on_cpu(model) ? kUsualCpuSequences : kUsualGpuSequences));
}

/// `free` is what the host has beside the model and its cache.
void plan_host(const Model::State& model, const CacheOptions& options, std::int64_t free, PageOptions& pages) {
  const std::int64_t state = model.state_bytes();
  const int tiers = (on_cpu(model) ? 0 : 1) + (state > 0 ? 1 : 0);
  const std::int64_t bytes = options.host_bytes.value_or(std::min(tiers * kUsualHostBytes, free / 4));
  if (bytes < 0) throw ArgumentError(concat("The cache's host_bytes must be 0 or more, not ", bytes, "."));
  if (bytes > free) {
    throw OutOfMemoryError(concat("The cache's host tier of ", format_bytes(bytes),
                                  " does not fit in memory: ", format_bytes(free), " is free. Ask for less."));
  }
  const bool spills = options.host_bytes || !on_cpu(model);
  if (state > 0) pages.snapshots = static_cast<int>(std::min((spills ? bytes / 2 : bytes) / state, kMostSnapshots));
  const std::int64_t for_pages = spills ? bytes - pages.snapshots * state : 0;
  pages.host_pages =
      static_cast<int>(std::min<std::int64_t>(for_pages / model.page_bytes(pages.format), kMaxContext / kPageTokens));
}

}  // namespace

CachePlan plan_cache(const Model::State& model, const CacheOptions& options, std::int64_t loading_bytes) {
  const CacheFormat format = CacheFormat::parse(options.type);
  check_sizes(options);
  const std::int64_t page = model.page_bytes(format);
  const auto bytes_of = [page](std::int64_t tokens) { return ceil_div(tokens, kPageTokens) * page; };
  const std::int64_t free = model.backend->free_memory();
  const std::int64_t weights = model.weights ? 0 : model.total(&Footprint::weights);
  const std::int64_t working = model.total(&Footprint::working) + loading_bytes;
  const std::int64_t spare = free - weights - working;
  // Some is left for a desktop or the caller's other work, and so that advice still holds on the next try. What a
  // process has free on the host also swings with its threads' heaps.
  const std::int64_t swing = on_cpu(model) ? std::min(spare / 2, 256 * kMiB) : 0;
  const std::int64_t usable = spare - std::max(spare / 10, swing);

  const std::optional<int> wanted = options.tokens ? options.tokens : options.context;
  const int slots = options.max_sequences.value_or(usual_slots(model, usable, bytes_of(wanted.value_or(0))));
  const std::int64_t states = slots * model.state_bytes();
  const auto fitting =
      static_cast<int>(std::clamp<std::int64_t>((usable - states) / page * kPageTokens, 0, kMaxContext));
  const int tokens = wanted.value_or(std::min(model.info.max_context, std::max(fitting, kPageTokens)));
  const std::int64_t cache = bytes_of(tokens);
  if (cache + states <= spare) {
    if (tokens > kMaxContext) {
      throw ArgumentError(concat("The context must be at most ", kMaxContext, " tokens, not ", tokens, "."));
    }
    CachePlan plan = {tokens, {.pages = ceil_div(tokens, kPageTokens), .format = format, .slots = slots}};
    plan_host(model, options, on_cpu(model) ? spare - cache - states : free_host_memory(), plan.pages);
    return plan;
  }

  const char* what = options.tokens ? "a cache of " : "a context of ";
  const std::int64_t fitting_slots = states > 0 ? (usable - cache) / model.state_bytes() : 0;
  std::string advice = "Free some memory, or use a lower bit rate, a smaller model or another device.";
  if (fitting > 0) advice = concat("Use ", what, fitting, " or less, or a smaller type of cache.");
  if (fitting_slots > 0) advice = concat("Use a max_sequences of ", fitting_slots, " or less.");
  throw OutOfMemoryError(concat(
      fitting > 0 || fitting_slots > 0 ? "The cache" : "The model", " does not fit in memory on ",
      model.backend->name(), ": ", weights > 0 ? concat("the weights need ", format_bytes(weights), ", ") : "", what,
      tokens, " tokens needs ", format_bytes(cache),
      states > 0 ? concat(", the state of ", slots, slots == 1 ? " sequence " : " sequences ", format_bytes(states))
                 : "",
      " and working memory ", format_bytes(working), model.draft_model ? ", the draft model's included" : "", ", but ",
      format_bytes(free), " is free. ", advice));
}

}  // namespace trelliq
