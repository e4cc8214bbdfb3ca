// A whole step of at most kStepRows rows in one launch: every multiprocessor runs every stage, with a grid barrier
// between stages. Launches would cost more than the stages' arithmetic, and memory would idle at each of them.

#include <algorithm>

#include "backends/cuda/delta_recurrent.cuh"
#include "backends/cuda/launch.hpp"
#include "backends/cuda/split_attention.cuh"
#include "backends/cuda/streamed_experts.cuh"

namespace trelliq::cuda {
namespace {

struct Orders {
  StageRecord stage;
  Share share;
};
constexpr int kStageWords = sizeof(StageRecord) / 4;
constexpr int kOrderWords = sizeof(Orders) / 4;
static_assert(kOrderWords <= kStepThreads && sizeof(Orders) == sizeof(StageRecord) + sizeof(Share));

/// The rings follow it in shared memory.
struct alignas(128) StepMemory {
  alignas(16) std::byte scratch[kScratchBytes];
  RingMemory rings[kStepWarps];
  GridBarrier barrier;
  StepSchedule schedule;
  StepView step;
  StepCounts counts;
  Row rows[kStepRows];
  int outputs[kStepRows];
  StateRun short_runs[kStepRows];
  Orders orders;
};

constexpr int shared_bytes(int ring_slots) { return sizeof(StepMemory) + kStepWarps * ring_slots * kSlotBytes; }
static_assert(shared_bytes(2) <= kSmallSharedBytes, "With one slot, a warp would wait out every copy.");

/// This thread's word of a stage's Orders.
__device__ __forceinline__ uint32_t load_order_word(const StepSchedule& schedule, int stage) {
  const auto* record = reinterpret_cast<const uint32_t*>(schedule.stages + stage);
  const auto* share = reinterpret_cast<const uint32_t*>(schedule.shares + stage * gridDim.x + blockIdx.x);
  return __ldg(threadIdx.x < kStageWords ? record + threadIdx.x : share + threadIdx.x - kStageWords);
}

__device__ __forceinline__ StepMemory& step_memory() {
  extern __shared__ __align__(128) std::byte shared[];
  return *reinterpret_cast<StepMemory*>(shared);
}

template <class Stage>
__device__ __forceinline__ const Stage& current_stage() {
  return reinterpret_cast<const Stage&>(step_memory().orders.stage.body);
}

__device__ __forceinline__ WeightRing own_ring(const StepSchedule& schedule) {
  return {schedule, step_memory().rings, reinterpret_cast<std::byte*>(&step_memory() + 1)};
}

template <class Scratch>
__device__ __forceinline__ Scratch& scratch_as() {
  static_assert(sizeof(Scratch) <= kScratchBytes);
  return reinterpret_cast<Scratch&>(step_memory().scratch);
}

// These aren't inlined: they need every register, and the compiler would hold some for values that it has hoisted out
// of the loop over stages.
template <class Head>
__device__ __noinline__ void attend() {
  StepMemory& memory = step_memory();
  const auto& stage = current_stage<AttentionStage>();
  for_each_task(stage.partials, memory.step, nullptr, memory.counts.rows, [&](const AttentionTask& task) {
    SplitAttention<Head>(stage, memory.step, task, scratch_as<AttentionScratch>()).run();
  });
}

__device__ __noinline__ void run_delta_net() {
  run_short_runs(current_stage<DeltaStage>(), step_memory().step, scratch_as<RecurrentScratch<kStepRows>>());
}

__device__ __forceinline__ StepSchedule uniform_schedule() {
  StepSchedule schedule = step_memory().schedule;
  schedule.ring_slots = uniform(schedule.ring_slots);
  schedule.bulk_copies = uniform(int{schedule.bulk_copies}) != 0;
  return schedule;
}

__device__ __noinline__ void run_products() {
  StepMemory& memory = step_memory();
  run_share(current_stage<ProductStage>(), memory.orders.share, memory.step, own_ring(uniform_schedule()),
            scratch_as<ProductScratch>(), memory.barrier);
}

__device__ __noinline__ void run_experts() {
  run_stage(current_stage<ExpertStage>(), step_memory().step, own_ring(uniform_schedule()),
            scratch_as<ExpertScratch>());
}

__device__ __noinline__ void run_small_stage(int kind) {
  const StepView& step = step_memory().step;
  if (kind == kStageKind<StoreStage>) return run_stage(current_stage<StoreStage>(), step);
  if (kind == kStageKind<RotationStage>) return run_stage(current_stage<RotationStage>(), step);
  if (kind == kStageKind<ConcatStage>) return run_stage(current_stage<ConcatStage>(), step);
  if (kind == kStageKind<HistoryStage>) return run_stage(current_stage<HistoryStage>(), step);
  const AttentionStage& stage = current_stage<AppendStage>().attention;
  with_head_type(
      stage, [&]<class Head>(Head) { append_heads<Head>(stage, step, scratch_as<float[kStepWarps][kMaxHeadDim]>()); });
}

__global__ __launch_bounds__(kStepThreads, 1) void step_kernel(const __grid_constant__ StepSchedule schedule,
                                                               const __grid_constant__ StepView uploaded) {
  StepMemory& memory = step_memory();
  own_ring(schedule).start();

  // Each barrier empties L1, so what every stage reads is kept in shared memory.
  if (threadIdx.x < kStepRows) {
    memory.rows[threadIdx.x] = uploaded.rows[threadIdx.x];
    memory.outputs[threadIdx.x] = uploaded.outputs[threadIdx.x];
    memory.short_runs[threadIdx.x] = uploaded.short_runs[threadIdx.x];
  }
  StepView step = uploaded;
  step.counts = &memory.counts;
  step.rows = memory.rows;
  step.outputs = memory.outputs;
  step.short_runs = memory.short_runs;
  if (threadIdx.x == kStepThreads - 1) memory.barrier = {&uploaded.counts->arrivals, 0};
  if (threadIdx.x == 0) {
    memory.counts = {
        .rows = uploaded.counts->rows, .outputs = uploaded.counts->outputs, .short_runs = uploaded.counts->short_runs};
    memory.step = step;
    memory.schedule = schedule;
  }

  for (int index = 0; index < schedule.stage_count; ++index) {
    if (threadIdx.x < kOrderWords)
      reinterpret_cast<uint32_t*>(&memory.orders)[threadIdx.x] = load_order_word(schedule, index);
    memory.barrier.wait();

    const int kind = uniform(memory.orders.stage.kind);
    if (kind == kStageKind<ProductStage>) {
      run_products();
    } else if (kind == kStageKind<AttentionStage>) {
      with_head_type(current_stage<AttentionStage>(), []<class Head>(Head) { attend<Head>(); });
    } else if (kind == kStageKind<DeltaStage>) {
      run_delta_net();
    } else if (kind == kStageKind<ExpertStage>) {
      run_experts();
    } else {
      run_small_stage(kind);
    }
    memory.barrier.arrive();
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

int ring_slots_within(int bytes) {
  return std::min(kMaxRingSlots, (bytes - shared_bytes(0)) / (kStepWarps * kSlotBytes));
}

void launch_step(const StepSchedule& schedule, const StepView& step, const Gpu& gpu, cudaStream_t stream) {
  allow_all_shared_memory(reinterpret_cast<const void*>(step_kernel));
  const void* arguments[] = {&schedule, &step};
  // A cooperative launch starts only when all its blocks fit at once, so a busy GPU can't deadlock the barriers.
  check(cudaLaunchCooperativeKernel(step_kernel, gpu.multiprocessors, kStepThreads, const_cast<void**>(arguments),
                                    shared_bytes(schedule.ring_slots), stream),
        "launching a step");
}

}  // namespace trelliq::cuda
