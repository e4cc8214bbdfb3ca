#include "trelliq/cache.hpp"

#include <algorithm>

#include "api/memory_plan.hpp"
#include "api/state.hpp"

namespace trelliq {

void check_cache_type(const std::string& type) { CacheFormat::parse(type); }

Cache::Cache(const Model& model, const CacheOptions& options) : state_(std::make_shared<State>()) {
  state_->model = model.state_;
  const int tokens = plan_tokens(*model.state_, options);
  state_->context = options.context.value_or(std::min(tokens, model.info().max_context));
  state_->pages = {ceil_div(tokens, kPageTokens), CacheFormat::parse(options.type),
                   plan_host_pages(*model.state_, options)};
  state_->page_bytes = model.state_->backend->page_bytes(model.state_->program, state_->pages.format);
  state_->store = model.state_->weights->make_pages(state_->pages);
}

int Cache::context() const { return state_->context; }

int Cache::tokens() const { return state_->tokens(); }

std::int64_t Cache::bytes() const { return state_->pages.pages * state_->page_bytes; }

std::int64_t Cache::bytes_per_token() const { return state_->page_bytes / kPageTokens; }

}  // namespace trelliq
