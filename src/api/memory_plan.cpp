#include "api/memory_plan.hpp"

#include <algorithm>

#include "core/host_memory.hpp"
#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

constexpr std::int64_t kUsualHostBytes = 4096 * kMiB;

std::int64_t page_bytes(const Model::State& model, const CacheOptions& cache) {
  return model.backend->page_bytes(model.program, CacheFormat::parse(cache.type));
}

}  // namespace

int plan_tokens(const Model::State& model, const CacheOptions& options, std::int64_t loading_bytes) {
  const std::optional<int> wanted = options.tokens ? options.tokens : options.context;
  const std::int64_t page = page_bytes(model, options);
  const int least = options.context.value_or(1);
  if (least < 1) throw ArgumentError(concat("The context must be at least 1 token, not ", least, "."));
  if (options.tokens && *options.tokens < least) {
    throw ArgumentError(concat("cache_tokens must be at least the context, ", least, ", not ", *options.tokens, "."));
  }
  const Footprint& footprint = model.footprint;
  const std::int64_t free = model.backend->free_memory();
  const std::int64_t weights = model.weights ? 0 : footprint.weights;
  const std::int64_t working = footprint.working + loading_bytes;
  const std::int64_t spare = free - weights - working;
  // Some is left for a desktop or the caller's other work, and so that advice still holds on the next try. What a
  // process has free on the host also swings with its threads' heaps.
  const std::int64_t swing = model.backend->name() == "cpu" ? std::min(spare / 2, 256 * kMiB) : 0;
  const std::int64_t usable = spare - std::max(spare / 10, swing);
  const auto fitting = static_cast<int>(std::clamp<std::int64_t>(usable / page * kPageTokens, 0, kMaxContext));
  const int context = wanted.value_or(std::min(model.info.max_context, std::max(fitting, kPageTokens)));
  const std::int64_t cache = ceil_div(std::int64_t{context}, kPageTokens) * page;
  if (cache <= spare) {
    if (context <= kMaxContext) return context;
    throw ArgumentError(concat("The context must be at most ", kMaxContext, " tokens, not ", context, "."));
  }

  const char* what = options.tokens ? "a cache of " : "a context of ";
  throw OutOfMemoryError(concat(
      fitting > 0 ? "The cache" : "The model", " does not fit in memory on ", model.backend->name(), ": ",
      weights > 0 ? concat("the weights need ", format_bytes(weights), ", ") : "", what, context, " tokens needs ",
      format_bytes(cache), " and working memory ", format_bytes(working), ", but ", format_bytes(free), " is free. ",
      fitting > 0 ? concat("Use ", what, fitting, " or less, or a smaller type of cache.")
                  : "Free some memory, or use a lower bit rate, a smaller model or another device."));
}

int plan_host_pages(const Model::State& model, const CacheOptions& cache) {
  const std::int64_t free = free_host_memory();
  const std::int64_t bytes =
      cache.host_bytes.value_or(model.backend->name() == "cpu" ? 0 : std::min(kUsualHostBytes, free / 4));
  if (bytes < 0) throw ArgumentError(concat("The cache's host_bytes must be 0 or more, not ", bytes, "."));
  if (bytes > free) {
    throw OutOfMemoryError(concat("The cache's host tier of ", format_bytes(bytes),
                                  " does not fit in memory: ", format_bytes(free), " is free. Ask for less."));
  }
  return static_cast<int>(std::min<std::int64_t>(bytes / page_bytes(model, cache), kMaxContext / kPageTokens));
}

}  // namespace trelliq
