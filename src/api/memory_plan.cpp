#include "api/memory_plan.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq {

int plan_context(const Model::State& model, std::optional<int> wanted, std::int64_t loading_bytes) {
  if (wanted && *wanted < 1) throw ArgumentError(concat("The context must be at least 1 token, not ", *wanted, "."));
  const Footprint& footprint = model.footprint;
  const std::int64_t free = model.backend->free_memory();
  const std::int64_t weights = model.weights ? 0 : footprint.weights;
  const std::int64_t working = footprint.working + loading_bytes;
  const std::int64_t spare = free - weights - working;
  // A tenth is left for a desktop or the caller's other work, and so that advice still holds on the next try.
  const auto fitting =
      static_cast<int>(std::clamp<std::int64_t>(spare / 10 * 9 / footprint.page * kPageTokens, 0, kMaxContext));
  const int context = wanted.value_or(std::min(model.info.max_context, std::max(fitting, kPageTokens)));
  const std::int64_t cache = ceil_div(std::int64_t{context}, kPageTokens) * footprint.page;
  if (cache <= spare) {
    if (context <= kMaxContext) return context;
    throw ArgumentError(concat("The context must be at most ", kMaxContext, " tokens, not ", context, "."));
  }

  throw OutOfMemoryError(
      concat(fitting > 0 ? "The cache" : "The model", " does not fit in memory on ", model.backend->name(), ": ",
             weights > 0 ? concat("the weights need ", format_bytes(weights), ", ") : "", "a context of ", context,
             " tokens needs ", format_bytes(cache), " and working memory ", format_bytes(working), ", but ",
             format_bytes(free), " is free. ",
             fitting > 0 ? concat("Use a context of ", fitting, " or less.")
                         : "Free some memory, or use a lower bit rate, a smaller model or another device."));
}

}  // namespace trelliq
