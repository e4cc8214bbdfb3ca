#include "api/memory_plan.hpp"

#include <algorithm>

#include "api/plan_report.hpp"
#include "core/host_memory.hpp"
#include "core/text.hpp"
#include "engine/window_pages.hpp"
#include "media/tower.hpp"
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
constexpr int kUsefulTokens = 8192;
constexpr int kUsefulSequences = 4;
constexpr std::int64_t kUsualCpuSequences = 16;
constexpr std::int64_t kUsualGpuSequences = 64;

/// What the two pools take, in a cache that holds a given number of pages.
class PoolCosts {
 public:
  PoolCosts(const Model::State& model, const Needs& needs)
      : page_(needs.page),
        window_page_(needs.window_page),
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
    const std::int64_t fitting = window_page_ > 0 ? room / window_page_ : pages;
    return std::clamp(std::min(std::max(usual, kShortPages * slots), fitting), least_window(pages), pages);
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

/// A limit that a part of the model has to keep: what is free of some memory, or a device's budget.
struct Account {
  std::vector<DevicePointer> devices;
  bool is_budget;
  Needs needs;  // What is still to be taken from `free`.
  std::int64_t free;
  PoolCosts costs;

  [[nodiscard]] bool is_host() const { return !is_budget && devices.front()->backend->uses_host_memory(); }
  [[nodiscard]] std::int64_t spare() const { return free - needs.weights - needs.tower - needs.working; }

  /// Some is left for a desktop or the caller's other work, and so that advice still holds on the next try. What a
  /// process has free on the host also swings with its threads' heaps.
  [[nodiscard]] std::int64_t usable() const {
    return is_budget ? spare() : spare() - std::max(spare() / 10, is_host() ? std::min(spare() / 2, 256 * kMiB) : 0);
  }
  [[nodiscard]] std::int64_t room(int slots) const { return usable() - slots * needs.state; }
  [[nodiscard]] std::int64_t least_bytes(int tokens) const { return costs.least_bytes(ceil_div(tokens, kPageTokens)); }
  /// They may take the margin too.
  [[nodiscard]] bool fits(int tokens, int slots) const { return least_bytes(tokens) + slots * needs.state <= spare(); }
};

std::int64_t largest_reserve(const std::vector<DevicePointer>& devices) {
  return std::ranges::max(devices, {}, &Device::reserve)->reserve;
}

/// The other caches of a load count as working memory, with their engines.
Needs needs_with(const Model::State& model, const Device& device, CacheFormat format, LoadExtras extras) {
  Needs needs = model.needs_on(device, format);
  for (const CacheOptions& cache : extras.caches) {
    check_cache_sizes(cache);
    const Needs own = model.needs_on(device, CacheFormat::parse(cache.type));
    needs.working += own.working + cache.max_sequences.value_or(1) * own.state +
                     PoolCosts(model, own)
                         .least_bytes(ceil_div(std::int64_t{useful_tokens(model, cache)}, std::int64_t{kPageTokens}));
  }
  return needs;
}

/// Devices that share their memory have one account of it, so unified memory counts once.
Account memory_account(const Model::State& model, CacheFormat format, LoadExtras extras,
                       std::vector<DevicePointer> sharers) {
  const Backend& backend = *sharers.front()->backend;
  Needs needs = {.working = extras.everywhere + (backend.uses_host_memory() ? extras.on_host : 0)};
  for (const DevicePointer& device : sharers) needs += needs_with(model, *device, format, extras);
  if (model.is_loaded()) needs.weights = 0;
  if (model.tower && model.tower->is_loaded()) needs.tower = 0;
  const std::int64_t free = std::max<std::int64_t>(backend.free_memory() - largest_reserve(sharers), 0);
  return {std::move(sharers), false, needs, free, {model, needs}};
}

std::vector<Account> accounts_of(const Model::State& model, CacheFormat format, LoadExtras extras) {
  const std::vector<DevicePointer> devices = model.devices();
  std::vector<Account> accounts;
  for (const DevicePointer& device : devices) {
    if (device->budget) {
      const Needs needs = needs_with(model, *device, format, extras);
      accounts.push_back({{device}, true, needs, *device->budget - device->lent, {model, needs}});
    }
    std::vector<DevicePointer> sharers = devices;
    std::erase_if(sharers, [&](const DevicePointer& other) { return !device->shares_memory_with(*other); });
    if (sharers.front() == device) accounts.push_back(memory_account(model, format, extras, std::move(sharers)));
  }
  return accounts;
}

/// The least that `amount` gives for any account.
template <class Amount>
int least_of(const std::vector<Account>& accounts, const Amount& amount) {
  return static_cast<int>(amount(std::ranges::min(accounts, {}, amount)));
}

/// A context that nobody asked for leaves the windows up to half.
int usual_tokens(const Account& account, int slots) {
  const std::int64_t room = account.room(slots);
  const PoolCosts& costs = account.costs;
  return fitting_tokens(room,
                        [&](int pages) { return costs.bytes(pages, costs.window_pages(pages, 1, slots, room / 2)); });
}

/// Whether there is room for the useful tokens. Those that were asked for may also take the margin.
bool holds(const Model::State& model, const CacheOptions& options, const Account& account, int slots) {
  const int tokens = useful_tokens(model, options);
  if (!asked_tokens(options)) return usual_tokens(account, slots) >= tokens;
  return account.fits(tokens, slots);
}

/// A fifth of the usable memory or the useful number, whichever is more; but fewer if the useful tokens need it.
int usual_slots(const Model::State& model, const CacheOptions& options, const Account& account) {
  const std::int64_t state = account.needs.state;
  if (state == 0) return kMaxOutputs;
  const std::int64_t share =
      std::min(account.usable() / 5, account.usable() - account.least_bytes(useful_tokens(model, options)));
  const bool on_cpu = std::ranges::all_of(account.devices, &Device::is_cpu);
  auto slots = static_cast<int>(
      std::clamp<std::int64_t>(share / state, kUsefulSequences, on_cpu ? kUsualCpuSequences : kUsualGpuSequences));
  while (slots > 1 && !holds(model, options, account, slots)) --slots;
  return slots;
}

std::string limit_in_words(const Account& account) {
  const Device& device = *account.devices.front();
  if (account.is_budget) {
    const std::int64_t lent = *device.budget - account.free;
    return concat("its budget is ", format_bytes(*device.budget),
                  lent > 0 ? concat(", of which the model's other caches take ", format_bytes(lent)) : "");
  }
  const std::int64_t reserve = largest_reserve(account.devices);
  return concat(format_bytes(account.free), " is free",
                reserve > 0 ? concat(" beside a reserve of ", format_bytes(reserve)) : "");
}

std::string place_in_words(const Model::State& model, const Account& account) {
  const Device& device = *account.devices.front();
  if (account.devices.size() == 1) {
    return concat(device.backend->name(), model.split ? concat(", which would run ", role_of(model, device)) : "");
  }
  std::vector<std::string> names;
  names.reserve(account.devices.size());
  for (const DevicePointer& sharer : account.devices) names.push_back(sharer->backend->name());
  return concat(join(names), ", which share it");
}

[[noreturn]] void refuse(const Model::State& model, const CacheOptions& options, const Account& account, int tokens,
                         int slots, bool has_other_caches) {
  const Needs& needs = account.needs;
  const std::int64_t cache = account.least_bytes(tokens);
  const std::int64_t states = slots * needs.state;
  const int fitting = fitting_tokens(account.room(slots), [&](int pages) { return account.costs.least_bytes(pages); });
  const char* what = options.tokens ? "a cache of " : "a context of ";
  const std::int64_t fitting_slots = states > 0 ? (account.usable() - cache) / needs.state : 0;
  std::string advice = concat(account.is_budget ? "Raise the budget" : "Free some memory",
                              ", or use a lower bit rate, a smaller model or another device.");
  if (fitting > 0) advice = concat("Use ", what, fitting, " or less, or a smaller type of cache.");
  if (fitting_slots > 0) advice = concat("Use a max_sequences of ", fitting_slots, " or less.");
  const bool holds_part = model.split && needs.weights < model.info.weight_bytes;
  const std::string whole =
      holds_part ? concat("All the weights need ", format_bytes(model.info.weight_bytes), ". ") : "";
  const auto clause = [](std::int64_t bytes, const std::string& before) {
    return bytes > 0 ? concat(before, " ", format_bytes(bytes), ", ") : "";
  };
  throw OutOfMemoryError(concat(
      fitting > 0 || fitting_slots > 0 ? "The cache" : "The model", " does not fit in memory on ",
      place_in_words(model, account), ": ", clause(needs.weights, "the weights need"),
      clause(needs.tower, "the vision tower needs"), clause(cache, concat(what, tokens, " tokens needs")),
      clause(states, concat("the state of ", slots, slots == 1 ? " sequence" : " sequences")), "and working memory ",
      format_bytes(needs.working), has_other_caches ? " with the other caches" : "",
      model.draft_model ? ", the draft model's included" : "", ", but ", limit_in_words(account), ". ", whole, advice));
}

void plan_host(const Model::State& model, const CacheOptions& options, const std::vector<Account>& accounts,
               PageOptions& pages) {
  const auto host = std::ranges::find_if(accounts, &Account::is_host);
  const std::int64_t free =
      host == accounts.end() ? free_host_memory() : host->spare() - host->needs.cache_bytes(pages);
  // Spilling within one memory would free none of it.
  const bool all_on_host = host != accounts.end() && host->devices.size() == model.devices().size();
  const Needs needs = model.needs(pages.format);
  const std::int64_t page_bytes = PoolCosts(model, needs).bytes(pages.pages, pages.window_pages);
  const std::int64_t state = needs.state;
  const int tiers = (all_on_host ? 0 : 1) + (state > 0 ? 1 : 0);
  const std::int64_t bytes = options.host_bytes.value_or(std::min(tiers * kUsualHostBytes, free / 4));
  if (bytes < 0) throw ArgumentError(concat("The cache's host_bytes must be 0 or more, not ", bytes, "."));
  if (bytes > free) {
    throw OutOfMemoryError(concat("The cache's host tier of ", format_bytes(bytes),
                                  " does not fit in memory: ", format_bytes(free), " is free. Ask for less."));
  }
  const bool spills = options.host_bytes || !all_on_host;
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

void check_cache_sizes(const CacheOptions& options) {
  const int least = options.context.value_or(1);
  if (least < 1) throw ArgumentError(concat("The context must be at least 1 token, not ", least, "."));
  if (options.tokens && *options.tokens < least) {
    throw ArgumentError(concat("cache_tokens must be at least the context, ", least, ", not ", *options.tokens, "."));
  }
  if (const int most = options.max_sequences.value_or(1); most < 1 || most > kMaxOutputs) {
    throw ArgumentError(concat("max_sequences must be from 1 to ", kMaxOutputs, ", not ", most, "."));
  }
}

int largest_window(const Model::State& model) {
  int window = model.info.window;
  if (!model.draft_model) return window;
  for (const CacheLayer& layer : model.draft_model->program.cache_layers) {
    if (layer.pool() == Pool::kWindow) window = std::max(window, layer.window);
  }
  return window;
}

int useful_tokens(const Model::State& model, const CacheOptions& options) {
  return asked_tokens(options).value_or(std::min(model.info.max_context, kUsefulTokens));
}

int useful_sequences(const CacheOptions& options) { return options.max_sequences.value_or(kUsefulSequences); }

bool gpus_have_room(const Model::State& model, const CacheOptions& options, LoadExtras extras) {
  return std::ranges::all_of(accounts_of(model, CacheFormat::parse(options.type), extras), [&](const Account& account) {
    return account.devices.front()->is_cpu() || holds(model, options, account, useful_sequences(options));
  });
}

CachePlan plan_cache(const Model::State& model, const CacheOptions& options, LoadExtras extras) {
  const CacheFormat format = CacheFormat::parse(options.type);
  check_cache_sizes(options);
  const std::vector<Account> accounts = accounts_of(model, format, extras);
  // The cache that the load was planned for doesn't grow into what that set aside.
  const bool was_planned = model.planned && model.planned->options == options;
  int slots = least_of(accounts, [&](const Account& account) { return usual_slots(model, options, account); });
  slots = options.max_sequences.value_or(was_planned ? std::min(slots, model.planned->slots) : slots);
  const int usual = least_of(accounts, [&](const Account& account) { return usual_tokens(account, slots); });
  const int longest = was_planned ? model.planned->tokens : model.info.max_context;
  const int tokens = asked_tokens(options).value_or(std::min(longest, std::max(usual, kPageTokens)));
  // The tightest, so that the advice holds for all.
  const auto left = [&](const Account& account) {
    return std::pair(account.fits(tokens, slots), usual_tokens(account, slots));
  };
  if (const Account& tightest = *std::ranges::min_element(accounts, {}, left); !left(tightest).first) {
    refuse(model, options, tightest, tokens, slots, !extras.caches.empty());
  }
  if (tokens > kMaxContext) {
    throw ArgumentError(concat("The context must be at most ", kMaxContext, " tokens, not ", tokens, "."));
  }

  const int pages = ceil_div(tokens, kPageTokens);
  const int contexts = ceil_div(tokens, options.context.value_or(model.info.max_context));
  const int window_pages = least_of(accounts, [&](const Account& account) {
    return account.costs.window_pages(pages, contexts, slots, account.room(slots) - account.costs.bytes(pages, 0));
  });
  CachePlan plan = {.tokens = tokens,
                    .context = options.context.value_or(std::min(tokens, model.info.max_context)),
                    .pages = {.pages = pages, .format = format, .slots = slots, .window_pages = window_pages}};
  plan_host(model, options, accounts, plan.pages);
  return plan;
}

}  // namespace trelliq
