#include "trelliq/cache.hpp"

#include <algorithm>

#include "api/memory_plan.hpp"
#include "api/state.hpp"

namespace trelliq {

void check_cache_type(const std::string& type) { CacheFormat::parse(type); }

Cache::Cache(const Model& model, const CacheOptions& options) : state_(std::make_shared<State>()) {
  state_->model = model.state_;
  const Model::State& owner = *model.state_;
  const CachePlan plan = plan_cache(owner, options);
  state_->context = options.context.value_or(std::min(plan.tokens, model.info().max_context));
  state_->pages = plan.pages;
  state_->page_bytes = owner.page_bytes(plan.pages.format, Pool::kWhole);
  state_->window_page_bytes = owner.page_bytes(plan.pages.format, Pool::kWindow);
  const auto make_store = [&plan](const Weights& weights, const Footprint& footprint) {
    PageOptions pages = plan.pages;
    if (footprint.state == 0) pages.snapshots = 0;
    return weights.make_pages(pages);
  };
  state_->store = make_store(*owner.weights, owner.footprint);
  if (const auto& draft = owner.draft_model) state_->draft_store = make_store(*draft->weights, draft->footprint);
}

int Cache::context() const { return state_->context; }

int Cache::tokens() const { return state_->tokens(); }

int Cache::window_tokens() const { return state_->pages.window_pages * kPageTokens; }

int Cache::max_sequences() const { return state_->pages.slots; }

std::int64_t Cache::bytes() const {
  return state_->pages.pages * state_->page_bytes + state_->pages.window_pages * state_->window_page_bytes +
         state_->pages.slots * state_->model->state_bytes();
}

std::int64_t Cache::bytes_per_token() const { return state_->page_bytes / kPageTokens; }

std::int64_t Cache::window_bytes_per_token() const { return state_->window_page_bytes / kPageTokens; }

}  // namespace trelliq
