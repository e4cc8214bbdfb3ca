#include "trelliq/cache.hpp"

#include "api/memory_plan.hpp"
#include "api/state.hpp"

namespace trelliq {

Cache::Cache(const Model& model, const CacheOptions& options) : state_(std::make_shared<State>()) {
  state_->model = model.state_;
  state_->context = plan_context(*model.state_, options.context);
  state_->pages = ceil_div(state_->context, kPageTokens);
  state_->store = model.state_->weights->make_pages(state_->pages);
}

int Cache::context() const { return state_->context; }

std::int64_t Cache::bytes() const { return state_->pages * state_->model->footprint.page; }

}  // namespace trelliq
