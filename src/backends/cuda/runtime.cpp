#include "backends/cuda/runtime.hpp"

#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq::cuda {
namespace {

/// Whether this process has a context on the GPU. Only the driver's own interface tells without making one.
bool is_running(int index) {
  using GetState = int (*)(int device, unsigned* flags, int* active);
  static void* const kGetState = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuDevicePrimaryCtxGetState", &function, 12000, cudaEnableDefault);
    return function;
  }();
  unsigned flags = 0;
  int active = 0;
  return kGetState != nullptr && reinterpret_cast<GetState>(kGetState)(index, &flags, &active) == 0 && active != 0;
}

}  // namespace

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would be blamed too.
  const std::string failure = concat("CUDA failed while ", doing, ": ", cudaGetErrorString(status), ".");
  if (status == cudaErrorMemoryAllocation) throw OutOfMemoryError(failure + " Close other programs that use the GPU.");
  throw DeviceError(failure + " Check the GPU with nvidia-smi, or use the device cpu.");
}

DeviceMemory allocate(std::int64_t bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, bytes);
  if (status != cudaSuccess) check(status, concat("allocating ", format_bytes(bytes)).c_str());
  return DeviceMemory(static_cast<std::byte*>(memory));
}

DeviceMemory allocate_zeros(std::int64_t bytes) {
  DeviceMemory memory = allocate(bytes);
  const Stream stream = make_stream();
  if (bytes > 0) check(cudaMemsetAsync(memory.get(), 0, bytes, stream.get()), "clearing memory");
  check(cudaStreamSynchronize(stream.get()), "clearing memory");
  return memory;
}

PinnedMemory allocate_pinned(std::int64_t bytes) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped), "allocating pinned host memory");
  return PinnedMemory(static_cast<std::byte*>(memory));
}

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return Stream(stream);
}

Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "creating an event");
  return Event(event);
}

void upload(void* to, const void* from, std::int64_t bytes, cudaStream_t stream) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream), "copying to the GPU");
  check(cudaStreamSynchronize(stream), "copying to the GPU");
}

void allow_all_shared_memory(const void* kernel) {
  int device = 0;
  int bytes = 0;
  check(cudaGetDevice(&device), "preparing a kernel");
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "preparing a kernel");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), "preparing a kernel");
}

DeviceScope::DeviceScope(int index) {
  check(cudaGetDevice(&previous_), "choosing the GPU");
  check(cudaSetDevice(index), "choosing the GPU");
  switched_ = previous_ != index;
}

// Selecting a GPU also starts it, which takes time and memory, so one that isn't running is not selected again.
DeviceScope::~DeviceScope() {
  if (switched_ && is_running(previous_)) cudaSetDevice(previous_);
}

}  // namespace trelliq::cuda
