#include "backends/cuda/cuda_runner.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "backends/cuda/draw_tables.hpp"
#include "backends/cuda/launch.hpp"
#include "backends/cuda/plan.hpp"
#include "backends/cuda/step_tables.hpp"

namespace trelliq::cuda {
namespace {

std::int64_t largest_working_bytes(const std::vector<Plan>& plans) {
  return std::ranges::max_element(plans, {}, &Plan::working_bytes)->working_bytes;
}

/// What stays on the device from step to step.
struct Carried {
  std::array<TokenId, kMaxOutputs> drawn;
  std::array<unsigned, kMaxOutputs> tickets;
};

/// Where the parts of a StepView lie for one plan. The page tables come last, so a step is one short copy.
struct StepLayout {
  static constexpr std::int64_t kOutputs = sizeof(StepCounts);
  std::int64_t rows;
  std::int64_t lone_rows;
  std::int64_t query_tiles;
  std::int64_t pages;

  explicit StepLayout(std::int64_t max_rows)
      : rows(kOutputs + std::min<std::int64_t>(max_rows, kMaxOutputs) * std::int64_t{sizeof(int)}),
        lone_rows(rows + max_rows * std::int64_t{sizeof(Row)}),
        query_tiles(lone_rows + max_rows * std::int64_t{sizeof(int)}),
        pages(query_tiles + max_rows * std::int64_t{sizeof(QueryTile)}) {}

  [[nodiscard]] std::int64_t bytes(std::int64_t page_entries) const {
    return pages + page_entries * std::int64_t{sizeof(int)};
  }

  [[nodiscard]] StepView view(std::byte* base, TokenId* drawn) const {
    return {address_in<StepCounts>(base, 0),
            address_in<Row>(base, rows),
            address_in<int>(base, kOutputs),
            address_in<int>(base, lone_rows),
            address_in<QueryTile>(base, query_tiles),
            address_in<int>(base, pages),
            drawn};
  }

  StepCounts write(const Batch& batch, std::byte* base) const {
    StepCounts counts = {static_cast<int>(batch.rows.size()), static_cast<int>(batch.outputs.size()), 0, 0, 0};
    for (int first = 0, end = 1; first < counts.rows; first = end++) {
      while (end < counts.rows && batch.rows[end].pages == batch.rows[first].pages) ++end;
      if (end - first == 1) {
        address_in<int>(base, lone_rows)[counts.lone_rows++] = first;
        continue;
      }
      for (int row = first; row < end; row += kQueryTileRows) {
        address_in<QueryTile>(base, query_tiles)[counts.query_tiles++] = {row, std::min(kQueryTileRows, end - row)};
      }
    }
    *address_in<StepCounts>(base, 0) = counts;
    std::ranges::copy(batch.rows, address_in<Row>(base, rows));
    std::ranges::copy(batch.outputs, address_in<int>(base, kOutputs));
    std::ranges::copy(batch.pages, address_in<int>(base, pages));
    return counts;
  }
};

/// A decode step costs the host two small copies and two launches, and the host doesn't wait for it to queue the next.
class CudaRunner final : public Runner {
 public:
  CudaRunner(const DeviceProgram& weights, const Gpu& gpu, CacheMemory& cache, const RunnerOptions& options)
      : gpu_(gpu),
        cache_(cache),
        result_width_(weights.program.result_width()),
        drawable_(options.drawable),
        draws_(result_width_, drawable_),
        working_(allocate(largest_working_bytes(
            make_plans({weights, gpu, cache.device(), cache.options(), nullptr}, options.max_rows)))),
        plans_(make_plans({weights, gpu, cache.device(), cache.options(), working_.get()}, options.max_rows)),
        carried_(allocate(sizeof(Carried))) {
    check(cudaMemsetAsync(carried_.get(), 0, sizeof(Carried), stream_.get()), "starting an engine");
    const StepTables tables(plans_.front(), gpu);
    tables_ = allocate(tables.bytes());
    schedule_ = tables.upload_to(tables_.get(), stream_.get());
    // Sequences may share pages, so each may list them all.
    const std::int64_t step_bytes =
        StepLayout(plans_.back().rows).bytes(std::int64_t{kMaxOutputs} * cache.options().pages);
    step_ = allocate(step_bytes);
    for (PinnedMemory& staged : staged_steps_) staged = allocate_pinned(step_bytes);
    for (const Plan& plan : plans_) {
      decode_graphs_.push_back(plan.streamed || plan.rows > kMaxOutputs ? nullptr : capture_decoding(plan));
    }
  }

  CudaRunner(const CudaRunner&) = delete;
  CudaRunner& operator=(const CudaRunner&) = delete;
  ~CudaRunner() override {
    cudaStreamSynchronize(stream_.get());
    cudaStreamSynchronize(backup_stream_.get());
  }

  [[nodiscard]] bool queues() const override { return true; }

  void submit(const Batch& batch) override {
    const DeviceScope scope(gpu_.index);
    copy_pages(batch);
    plan_ = &*std::ranges::find_if(plans_, [&](const Plan& plan) { return plan.rows >= std::ssize(batch.rows); });
    const Graph& graph = decode_graphs_[plan_ - plans_.data()];
    std::swap(staged_steps_[0], staged_steps_[1]);  // The step before may not have been sent yet.
    const StepLayout layout(plan_->rows);
    const StepCounts counts = layout.write(batch, staged_steps_[0].get());
    check(cudaMemcpyAsync(step_.get(), staged_steps_[0].get(), layout.bytes(std::ssize(batch.pages)),
                          cudaMemcpyHostToDevice, stream_.get()),
          "sending a step");
    if (plan_->streamed) {
      launch_step(schedule_, view(*plan_), gpu_, stream_.get());
    } else if (graph && counts.query_tiles == 0) {
      check(cudaGraphLaunch(graph.get(), stream_.get()), "launching a step");
    } else {
      launch_stages(*plan_, counts);
    }
    back_up_pages(batch);
  }

  void draw(std::span<const Draw> draws) override {
    const DeviceScope scope(gpu_.index);
    for (int first = 0; first < std::ssize(draws);) {
      if (first > 0) check(cudaStreamSynchronize(stream_.get()), "running a step");
      const std::span<const Draw> sent = draws_.send(draws.subspan(first), stream_.get());
      launch_sampling(plan_->sampling,
                      {sent.data(), first, static_cast<int>(sent.size()), drawable_,
                       address_in<unsigned>(carried_.get(), offsetof(Carried, tickets)), view(*plan_).drawn,
                       address_in<Sample>(samples_.get(), 0)},
                      stream_.get());
      first += static_cast<int>(sent.size());
    }
    fetch_values(draws, plan_->sampling.logits);
    check(cudaEventRecord(drawn_.get(), stream_.get()), "queueing a step");
    outputs_ = draws.size();
  }

  std::span<const Sample> collect() override {
    check(cudaEventSynchronize(drawn_.get()), "running a step");
    return {address_in<Sample>(samples_.get(), 0), outputs_};
  }

 private:
  static constexpr const char* kCopying = "copying pages of the cache";

  void copy_pages(const Batch& batch) {
    if (std::exchange(backing_up_, false)) check(cudaStreamWaitEvent(stream_.get(), backed_up_.get()), kCopying);
    for (const PageCopy& copy : batch.copies) cache_.copy(copy, stream_.get());
    if (!batch.backups.empty()) check(cudaEventRecord(copied_.get(), stream_.get()), kCopying);
  }

  /// After the step's own launches, since pinning a page takes the host a while.
  void back_up_pages(const Batch& batch) {
    cache_.expect_spills(batch.pages);
    if (batch.backups.empty()) return;
    check(cudaStreamWaitEvent(backup_stream_.get(), copied_.get()), kCopying);
    for (const PageCopy& copy : batch.backups) cache_.copy(copy, backup_stream_.get());
    check(cudaEventRecord(backed_up_.get(), backup_stream_.get()), kCopying);
    backing_up_ = true;
  }

  [[nodiscard]] StepView view(const Plan& plan) const {
    return StepLayout(plan.rows).view(step_.get(), address_in<TokenId>(carried_.get(), offsetof(Carried, drawn)));
  }

  void launch_stages(const Plan& plan, StepCounts counts) const {
    const TiledLaunch on = {view(plan), counts, gpu_.multiprocessors, stream_.get()};
    for (const Stage& stage : plan.stages) std::visit([&](const auto& body) { launch(body, on); }, stage);
  }

  /// The launches for any step of this plan in which every row is alone in its sequence.
  [[nodiscard]] Graph capture_decoding(const Plan& plan) const {
    check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeRelaxed), "recording a graph");
    launch_stages(plan, {plan.rows, plan.rows, plan.rows, 0, 0});
    cudaGraph_t recorded = nullptr;
    check(cudaStreamEndCapture(stream_.get(), &recorded), "recording a graph");
    const std::unique_ptr<CUgraph_st, Destroy<cudaGraphDestroy>> owner(recorded);
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, recorded), "building a graph");
    Graph graph(executable);
    check(cudaGraphUpload(executable, stream_.get()), "building a graph");
    return graph;
  }

  void fetch_values(std::span<const Draw> draws, const Source& result) const {
    for (std::size_t index = 0; index < draws.size(); ++index) {
      if (draws[index].values == nullptr) continue;
      check(cudaMemcpyAsync(draws[index].values, result.values + index * result.stride, result_width_ * sizeof(float),
                            cudaMemcpyDeviceToHost, stream_.get()),
            "fetching logits");
    }
  }

  Gpu gpu_;
  CacheMemory& cache_;
  int result_width_;
  int drawable_;
  Stream stream_ = make_stream();
  Stream backup_stream_ = make_stream();
  DrawTables draws_;
  DeviceMemory working_;
  std::vector<Plan> plans_;
  DeviceMemory carried_;
  DeviceMemory tables_;
  DeviceMemory step_;
  StepSchedule schedule_ = {};
  std::vector<Graph> decode_graphs_;  // For each plan; null where there is none.
  std::array<PinnedMemory, 2> staged_steps_;
  PinnedMemory samples_ = allocate_pinned(sizeof(Sample) * kMaxOutputs);  // The sampler writes here directly.
  Event drawn_ = make_event();
  Event copied_ = make_event();
  Event backed_up_ = make_event();
  bool backing_up_ = false;
  const Plan* plan_ = nullptr;  // Of the latest step.
  std::size_t outputs_ = 0;
};

}  // namespace

std::int64_t working_bytes(const Program& program, const Gpu& gpu, int max_rows) {
  // The step kernel's tables, the kernels' code, the graphs, and each allocation's rounding.
  constexpr std::int64_t kAllowance = 64 * kMiB;
  const DeviceProgram weights(program, nullptr);
  return largest_working_bytes(make_plans({weights, gpu, nullptr, {}, nullptr}, max_rows)) +
         DrawTables::bytes(program.result_width()) + kAllowance;
}

std::unique_ptr<Runner> make_runner(const DeviceProgram& weights, const Gpu& gpu, CacheMemory& cache,
                                    const RunnerOptions& options) {
  const DeviceScope scope(gpu.index);
  return std::make_unique<CudaRunner>(weights, gpu, cache, options);
}

}  // namespace trelliq::cuda
