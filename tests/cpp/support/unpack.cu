#include "backends/cuda/device_program.hpp"
#include "backends/cuda/trellis.cuh"
#include "support/unpack.hpp"

namespace trelliq::test {
namespace {

using namespace cuda;

/// A warp to each unit.
__global__ void unpack_kernel(DeviceMatrix matrix, uint16_t* out) {
  with_encoding(matrix.encoding, [&]<class Enc>(Enc) {
    if constexpr (Enc::kFamily != Family::kPlain) {
      const TrellisUnit<Enc> unit(matrix.units + matrix.unit_offset(0, blockIdx.x), matrix.scramble);
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int run = i / 16;
        const int input = i % 8 * 2;
        const int upper = i / 8 % 2;
        const uint32_t pair = unit.weights(run, input, upper);
        uint16_t* to =
            out + ((4 * run + lane_id() % 4) * kTile + input) * kBlock + blockIdx.x * kTile + 8 * upper + lane_id() / 4;
        to[0] = pair & 0xFFFF;
        to[kBlock] = pair >> 16;
      }
    }
  });
}

}  // namespace

std::vector<std::uint16_t> unpack_on_gpu(const Matrix& matrix) {
  Program program;
  program.matrices = {matrix};
  const DeviceMemory memory = allocate(DeviceProgram(program, nullptr).bytes);
  const DeviceProgram placed(program, memory.get());
  load_weights(placed, {}, {});
  const PinnedMemory out = allocate_pinned(2 * kBlock * kBlock);
  auto* weights = reinterpret_cast<uint16_t*>(out.get());
  unpack_kernel<<<kBlock / kTile, kWarpSize>>>(placed.matrices[0], weights);
  check(cudaDeviceSynchronize(), "unpacking");
  return {weights, weights + kBlock * kBlock};
}

}  // namespace trelliq::test
