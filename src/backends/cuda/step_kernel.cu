// A whole step of at most kStepRows rows in one launch: every multiprocessor runs every stage, with a grid barrier
// between stages. Launches would cost more than the stages' arithmetic, and memory would idle at each of them.

#include <algorithm>

#include "backends/cuda/broad_attention.cuh"
#include "backends/cuda/delta_recurrent.cuh"
#include "backends/cuda/head_product.cuh"
#include "backends/cuda/key_choice.cuh"
#include "backends/cuda/launch.hpp"
#include "backends/cuda/split_attention.cuh"
#include "backends/cuda/streamed_experts.cuh"

namespace trelliq::cuda {
namespace {

struct Orders {
  StageRecord stage;
  Share share;
};
constexpr int kStageVectors = sizeof(StageRecord) / 16;
constexpr int kOrderVectors = sizeof(Orders) / 16;
static_assert(kOrderVectors <= kStepThreads && sizeof(Orders) == sizeof(StageRecord) + sizeof(Share));

/// Where a warp is. It rests in shared memory, so that no register has to outlast a task.
struct Progress {
  int stage;
  int task;
};

/// The rings follow it in shared memory.
struct alignas(128) StepMemory {
  Scratch scratch;
  RingMemory rings[kStepWarps];
  GridBarrier barrier;
  StepSchedule schedule;
  StepView step;
  StepCounts counts;
  Row rows[kStepRows];
  int outputs[kStepRows];
  StateRun short_runs[kStepRows];
  Orders orders[2];  // For even and odd stages.
  Progress progress[kStepWarps];
  AttentionTask attention;
  int attention_tasks;
};

constexpr int shared_bytes(int ring_bytes) { return sizeof(StepMemory) + kStepWarps * ring_bytes; }
static_assert(shared_bytes(2 * kSlotBytes) <= kSmallSharedBytes, "With one slot, a warp would wait out every copy.");

__device__ __forceinline__ StepMemory& step_memory() {
  extern __shared__ __align__(128) std::byte shared[];
  return *reinterpret_cast<StepMemory*>(shared);
}

/// Starts fetching a stage's Orders.
__device__ __forceinline__ void fetch_orders(const StepSchedule& schedule, int index) {
  if (threadIdx.x < kOrderVectors) {
    const auto* record = reinterpret_cast<const uint4*>(schedule.stages + index);
    const auto* share = reinterpret_cast<const uint4*>(schedule.shares + index * gridDim.x + blockIdx.x);
    copy_async(reinterpret_cast<uint4*>(step_memory().orders + index % 2U) + threadIdx.x,
               threadIdx.x < kStageVectors ? record + threadIdx.x : share + threadIdx.x - kStageVectors);
  }
  close_copy_batch();
}

__device__ __forceinline__ Progress& own_progress() { return step_memory().progress[threadIdx.x / kWarpSize]; }

__device__ __forceinline__ void set_progress(int stage, int task) {
  __syncwarp();
  if (lane_id() == 0) own_progress() = {stage, task};
  __syncwarp();
}

/// Returns whether this thread block has another of the stage's tasks.
__device__ __forceinline__ bool next_task(int count) {
  const Progress done = own_progress();
  set_progress(done.stage, done.task + gridDim.x);
  return done.task + gridDim.x < count;
}

__device__ __forceinline__ const Orders& current_orders() { return step_memory().orders[own_progress().stage % 2U]; }

template <class Stage>
__device__ __forceinline__ const Stage& current_stage() {
  return reinterpret_cast<const Stage&>(current_orders().stage.body);
}

/// Of a thread block's tasks, the first waits.
__device__ __forceinline__ auto wait_for_earlier_stages(int task) {
  return WaitOnce([task] {
    if (task == blockIdx.x) step_memory().barrier.wait();
  });
}

__device__ __forceinline__ WeightRing own_ring(const StepSchedule& schedule) {
  return {schedule, step_memory().rings, reinterpret_cast<std::byte*>(&step_memory() + 1)};
}

template <class Layout>
__device__ __forceinline__ Layout& scratch_as() {
  return step_memory().scratch.as<Layout>();
}

template <class Head>
using StepAttention = SplitAttention<Head, kStepWarps>;
constexpr int kNoTask = -1;

// These aren't inlined: they need every register, and the compiler would hold some for values that it has hoisted out
// of the loop over stages. Each waits at the barrier once, after it has done what it can without the stage before.
template <class Head>
__device__ __noinline__ int start_attending() {
  StepMemory& memory = step_memory();
  const auto& stage = current_stage<AttentionStage>();
  const int index = uniform(own_progress().task);
  const AttentionTasks<kHeadsPerTask> tasks(stage.partials, nullptr, memory.counts.rows);
  if (threadIdx.x == 0 && index == blockIdx.x) memory.attention_tasks = tasks.count(stage.partials.max_splits);
  auto wait = wait_for_earlier_stages(index);
  int page = kNoTask;
  tasks.take(memory.step, index, [&](const AttentionTask& task) {
    if (threadIdx.x == 0) memory.attention = task;
    page = StepAttention<Head>(stage, memory.step, task, scratch_as<AttentionScratch<kStepWarps>>()).start(wait);
  });
  wait();
  return page;
}

template <class Head, bool kPlain>
__device__ __noinline__ bool finish_attending(int page) {
  StepMemory& memory = step_memory();
  if (uniform(page) != kNoTask) {
    __syncthreads();
    StepAttention<Head>(current_stage<AttentionStage>(), memory.step, memory.attention,
                        scratch_as<AttentionScratch<kStepWarps>>())
        .template finish<kPlain>(page);
  }
  return next_task(memory.attention_tasks);
}

template <class Head, bool kPlain>
__device__ __forceinline__ void attend() {
  while (uniform(int{finish_attending<Head, kPlain>(start_attending<Head>())}) != 0) continue;
}

__device__ __noinline__ bool run_delta_net() {
  const StepView& step = step_memory().step;
  const auto& stage = current_stage<DeltaStage>();
  const int task = uniform(own_progress().task);
  auto wait = wait_for_earlier_stages(task);
  if (task < count_recurrent_tasks(stage, step))
    run_recurrent_task(stage, step, task, scratch_as<RecurrentScratch<kStepRows>>(), wait);
  wait();
  return next_task(count_recurrent_tasks(stage, step));
}

__device__ __forceinline__ StepSchedule uniform_schedule() {
  StepSchedule schedule = step_memory().schedule;
  schedule.ring_slots = uniform(schedule.ring_slots);
  schedule.slot_bytes = uniform(schedule.slot_bytes);
  schedule.bulk_copies = uniform(int{schedule.bulk_copies}) != 0;
  return schedule;
}

__device__ __forceinline__ int product_rows() {
  const StepCounts& counts = step_memory().counts;
  return uniform(current_stage<ProductStage>().feed.selected ? counts.outputs : counts.rows);
}

__device__ __noinline__ void share_inputs() {
  stage_shared_inputs(current_stage<ProductStage>(), step_memory().step, product_rows(), step_memory().barrier);
}

__device__ __noinline__ void run_products() {
  StepMemory& memory = step_memory();
  const int rows = product_rows();
  if (shares_inputs(rows)) share_inputs();
  const StepSchedule schedule = uniform_schedule();
  run_share(current_stage<ProductStage>(), current_orders().share, memory.step, rows, own_ring(schedule),
            scratch_as<ProductScratch>(), memory.barrier);
}

__device__ __noinline__ void run_experts() {
  const StepView& step = step_memory().step;
  const StepSchedule schedule = uniform_schedule();
  const int task = uniform(own_progress().task);
  auto wait = wait_for_earlier_stages(task);
  run_expert_task(current_stage<ExpertStage>(), step, task, own_ring(schedule), scratch_as<ExpertScratch>(), wait);
}

__device__ __noinline__ bool next_expert_task() {
  return next_task(count_expert_tasks(current_stage<ExpertStage>(), step_memory().step));
}

template <class Head>
__device__ __noinline__ void append() {
  append_heads<Head>(current_stage<AppendStage>().attention, step_memory().step,
                     scratch_as<float[kStepWarps][kWidestHead]>());
}

template <class Stage>
__device__ __noinline__ void run_with_scratch() {
  run_stage(current_stage<Stage>(), step_memory().step, step_memory().scratch);
}

__device__ __noinline__ void run_small_stage(int kind) {
  const StepView& step = step_memory().step;
  step_memory().barrier.wait();
  if (kind == kStageKind<StoreStage>) return run_stage(current_stage<StoreStage>(), step);
  if (kind == kStageKind<RotationStage>) return run_stage(current_stage<RotationStage>(), step);
  if (kind == kStageKind<ConcatStage>) return run_stage(current_stage<ConcatStage>(), step);
  if (kind == kStageKind<HistoryStage>) return run_stage(current_stage<HistoryStage>(), step);
  if (kind == kStageKind<MapStage>) return run_stage(current_stage<MapStage>(), step);
  if (kind == kStageKind<NormStage>) return run_with_scratch<NormStage>();
  if (kind == kStageKind<BroadHeadsStage>) return run_with_scratch<BroadHeadsStage>();
  if (kind == kStageKind<BroadAttentionStage>) return run_with_scratch<BroadAttentionStage>();
  if (kind == kStageKind<ChoiceStage>) return run_with_scratch<ChoiceStage>();
  if (kind == kStageKind<HeadProductStage>) return run_with_scratch<HeadProductStage>();
  with_head_type(current_stage<AppendStage>().attention, []<class Head>(Head) { append<Head>(); });
}

/// Arrives at the barrier, unless the step has only begun. Returns the bits of the stage's Dispatch.
__device__ __noinline__ int next_stage() {
  StepMemory& memory = step_memory();
  const int index = own_progress().stage + 1;
  wait_for_copy_batches<0>();
  __syncthreads();
  const int bits = memory.orders[index % 2U].stage.dispatch.bits;
  if (index > 0) memory.barrier.arrive();
  set_progress(index, blockIdx.x);
  if (Dispatch{bits}.kind() != Dispatch::kEnd) fetch_orders(memory.schedule, index + 1);
  return bits;
}

__global__ __launch_bounds__(kStepThreads, 1) void step_kernel(const __grid_constant__ StepSchedule schedule,
                                                               const __grid_constant__ StepView uploaded) {
  StepMemory& memory = step_memory();
  fetch_orders(schedule, 0);
  set_progress(-1, 0);
  own_ring(schedule).start();

  // Each barrier empties L1, so what every stage reads is kept in shared memory.
  if (threadIdx.x < kStepRows) {
    memory.rows[threadIdx.x] = uploaded.rows[threadIdx.x];
    // Products look up their first row even if they have none.
    memory.outputs[threadIdx.x] = threadIdx.x < uploaded.counts->outputs ? uploaded.outputs[threadIdx.x] : 0;
    memory.short_runs[threadIdx.x] = uploaded.short_runs[threadIdx.x];
  }
  StepView step = uploaded;
  step.counts = &memory.counts;
  step.rows = memory.rows;
  step.outputs = memory.outputs;
  step.short_runs = memory.short_runs;
  if (threadIdx.x == kStepThreads - 1) memory.barrier = {uploaded.arrivals, 0};
  if (threadIdx.x == 0) {
    memory.counts = {
        .rows = uploaded.counts->rows, .outputs = uploaded.counts->outputs, .short_runs = uploaded.counts->short_runs};
    memory.step = step;
    memory.schedule = schedule;
  }

  __syncthreads();

  for (;;) {
    const Dispatch next = {uniform(next_stage())};
    const int kind = next.kind();
    if (kind == kStageKind<ProductStage>) {
      run_products();
    } else if (kind == kStageKind<AttentionStage>) {
      with_head_type(next.head_dim(), next.cache_kind(), [&]<class Head>(Head) {
        if (next.plain_scores()) return attend<Head, true>();
        attend<Head, false>();
      });
    } else if (kind == kStageKind<DeltaStage>) {
      while (uniform(int{run_delta_net()}) != 0) continue;
    } else if (kind == kStageKind<ExpertStage>) {
      do {
        run_experts();
      } while (uniform(int{next_expert_task()}) != 0);
    } else if (kind == Dispatch::kEnd) {
      return;
    } else {
      run_small_stage(kind);
    }
  }
}

}  // namespace

int compiled_architecture() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, step_kernel);
  if (status == cudaErrorMemoryAllocation) check(status, "loading the kernels");
  cudaGetLastError();
  return status == cudaSuccess ? attributes.ptxVersion : 0;
}

int ring_slots_within(int bytes, int slot_bytes) {
  return std::min(kMaxRingSlots, (bytes - shared_bytes(0)) / (kStepWarps * slot_bytes));
}

void launch_step(const StepSchedule& schedule, const StepView& step, const Gpu& gpu, cudaStream_t stream) {
  allow_all_shared_memory(reinterpret_cast<const void*>(step_kernel));
  const void* arguments[] = {&schedule, &step};
  // A cooperative launch starts only when all its blocks fit at once, so a busy GPU can't deadlock the barriers.
  check(cudaLaunchCooperativeKernel(step_kernel, gpu.multiprocessors, kStepThreads, const_cast<void**>(arguments),
                                    shared_bytes(schedule.ring_slots * schedule.slot_bytes), stream),
        "launching a step");
}

}  // namespace trelliq::cuda
