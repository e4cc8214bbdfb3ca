#include "api/memory_plan.hpp"

#include <algorithm>

#include "core/host_memory.hpp"
#include "core/text.hpp"
#include "engine/window_pages.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

static_assert(kMaxSequences == kMaxOutputs);

/// For spilled pages, and as much again for snapshots.
constexpr std::int64_t kUsualHostBytes = 4096 * kMiB;
/// Each request is compared with them all.
constexpr std::int64_t kMostSnapshots = 256;
/// The window pool has room for a request of this many pages in every slot.
constexpr std::int64_t kShortPages = 2;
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

/// What the two pools take, in a cache that holds a given number of pages.
class PoolCosts {
 public:
  PoolCosts(const Model::State& model, CacheFormat format)
      : page_(model.page_bytes(format, Pool::kWhole)),
        window_page_(model.page_bytes(format, Pool::kWindow)),
        window_(largest_window(model)),
        step_rows_(model.footprint.max_rows) {}

  [[nodiscard]] std::int64_t bytes(std::int64_t pages, std::int64_t window_pages) const {
    return pages * page_ + window_pages * window_page_;
  }
  /// With the fewest window pages on which any one sequence runs at full speed.
  [[nodiscard]] std::int64_t least_bytes(std::int64_t pages) const { return bytes(pages, least_window(pages)); }

  /// Beyond the fewest, there is a window for each further context that the cache holds. An eighth of the cache
  /// is for other requests and cached windows. These give way if `room` bytes don't hold them.
  [[nodiscard]] std::int64_t window_pages(std::int64_t pages, std::int64_t contexts, int slots,
                                          std::int64_t room) const {
    if (window_ == 0) return 0;
    const std::int64_t further = std::min<std::int64_t>(contexts, slots) - 1;
    const std::int64_t usual = least_window(pages) + further * window_pages_for(window_, 1) + pages / 8;
    return std::clamp(std::min(std::max(usual, kShortPages * slots), room / window_page_), least_window(pages), pages);
  }

 private:
  [[nodiscard]] std::int64_t least_window(std::int64_t pages) const {
    return window_ == 0 ? 0 : std::min<std::int64_t>(pages, window_pages_for(window_, step_rows_));
  }

  std::int64_t page_;
  std::int64_t window_page_;
  int window_;
  int step_rows_;
};

/// The most tokens whose pages take no more than `room`, given their bytes as a function of their number.
template <class Bytes>
int fitting_tokens(std::int64_t room, const Bytes& bytes_of) {
  int pages = 0;
  for (int more = kMaxContext / kPageTokens; more > 0; more /= 2) {
    if (pages + more <= kMaxContext / kPageTokens && bytes_of(pages + more) <= room) pages += more;
  }
  return pages * kPageTokens;
}

/// A fifth of the usable memory, or less if the pages that were asked for need it.
int usual_slots(const Model::State& model, std::int64_t usable, std::int64_t wanted_page_bytes) {
  if (model.state_bytes() == 0) return kMaxOutputs;
  const std::int64_t fitting = std::min(usable / 5, usable - wanted_page_bytes) / model.state_bytes();
  return static_cast<int>(
      std::clamp<std::int64_t>(fitting, 1, on_cpu(model) ? kUsualCpuSequences : kUsualGpuSequences));
}

/// `free` is what the host has beside the model and its cache, and `page_bytes` what both pools take on the device.
void plan_host(const Model::State& model, const CacheOptions& options, std::int64_t free, std::int64_t page_bytes,
               PageOptions& pages) {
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
  // The pools keep the proportion that they have on the device.
  const auto scaled = [&](int on_device) {
    return static_cast<int>(std::min<std::int64_t>(for_pages * on_device / page_bytes, kMaxContext / kPageTokens));
  };
  pages.host_pages = scaled(pages.pages);
  pages.host_window_pages = scaled(pages.window_pages);
}

}  // namespace

int largest_window(const Model::State& model) {
  int window = model.info.window;
  if (!model.draft_model) return window;
  for (const CacheLayer& layer : model.draft_model->program.cache_layers) {
    if (layer.pool() == Pool::kWindow) window = std::max(window, layer.window);
  }
  return window;
}

CachePlan plan_cache(const Model::State& model, const CacheOptions& options, std::int64_t loading_bytes) {
  const CacheFormat format = CacheFormat::parse(options.type);
  check_sizes(options);
  const PoolCosts costs(model, format);
  const auto bytes_of = [&](std::int64_t tokens) { return costs.least_bytes(ceil_div(tokens, kPageTokens)); };
  const std::int64_t free = model.backend->free_memory();
  const std::int64_t weights = model.weights ? 0 : model.total(&Footprint::weights);
  const std::int64_t working = model.total(&Footprint::working) + loading_bytes;
  const std::int64_t tower = model.unloaded_tower_bytes();
  const std::int64_t spare = free - weights - tower - working;
  // Some is left for a desktop or the caller's other work, and so that advice still holds on the next try. What a
  // process has free on the host also swings with its threads' heaps.
  const std::int64_t swing = on_cpu(model) ? std::min(spare / 2, 256 * kMiB) : 0;
  const std::int64_t usable = spare - std::max(spare / 10, swing);

  const std::optional<int> wanted = options.tokens ? options.tokens : options.context;
  const int slots = options.max_sequences.value_or(usual_slots(model, usable, bytes_of(wanted.value_or(0))));
  const std::int64_t states = slots * model.state_bytes();
  const std::int64_t room = usable - states;
  // A context that nobody asked for leaves the windows up to half.
  const int usual = fitting_tokens(
      room, [&](int pages) { return costs.bytes(pages, costs.window_pages(pages, 1, slots, room / 2)); });
  const int tokens = wanted.value_or(std::min(model.info.max_context, std::max(usual, kPageTokens)));
  const std::int64_t cache = bytes_of(tokens);
  if (cache + states <= spare) {
    if (tokens > kMaxContext) {
      throw ArgumentError(concat("The context must be at most ", kMaxContext, " tokens, not ", tokens, "."));
    }
    const int pages = ceil_div(tokens, kPageTokens);
    const int contexts = ceil_div(tokens, options.context.value_or(model.info.max_context));
    const auto window_pages =
        static_cast<int>(costs.window_pages(pages, contexts, slots, room - costs.bytes(pages, 0)));
    const std::int64_t bytes = costs.bytes(pages, window_pages);
    CachePlan plan = {tokens, {.pages = pages, .format = format, .slots = slots, .window_pages = window_pages}};
    plan_host(model, options, on_cpu(model) ? spare - bytes - states : free_host_memory(), bytes, plan.pages);
    return plan;
  }

  const int fitting = fitting_tokens(room, [&](int pages) { return costs.least_bytes(pages); });
  const char* what = options.tokens ? "a cache of " : "a context of ";
  const std::int64_t fitting_slots = states > 0 ? (usable - cache) / model.state_bytes() : 0;
  std::string advice = "Free some memory, or use a lower bit rate, a smaller model or another device.";
  if (fitting > 0) advice = concat("Use ", what, fitting, " or less, or a smaller type of cache.");
  if (fitting_slots > 0) advice = concat("Use a max_sequences of ", fitting_slots, " or less.");
  throw OutOfMemoryError(concat(
      fitting > 0 || fitting_slots > 0 ? "The cache" : "The model", " does not fit in memory on ",
      model.backend->name(), ": ", weights > 0 ? concat("the weights need ", format_bytes(weights), ", ") : "",
      tower > 0 ? concat("the vision tower needs ", format_bytes(tower), ", ") : "", what, tokens, " tokens needs ",
      format_bytes(cache),
      states > 0 ? concat(", the state of ", slots, slots == 1 ? " sequence " : " sequences ", format_bytes(states))
                 : "",
      " and working memory ", format_bytes(working), model.draft_model ? ", the draft model's included" : "", ", but ",
      format_bytes(free), " is free. ", advice));
}

}  // namespace trelliq
