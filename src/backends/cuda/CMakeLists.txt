target_sources(trelliq PRIVATE
  cache_memory.cpp
  cuda_backend.cpp
  cuda_runner.cpp
  device_program.cpp
  draw_tables.cpp
  host_tier.cpp
  packing.cu
  plan.cpp
  plan_values.cpp
  work_split.cpp
  row_kernels.cu
  runtime.cpp
  sampling.cu
  state_memory.cpp
  step_kernel.cu
  step_layout.cpp
  step_tables.cpp
  tiled_attention.cu
  tiled_delta.cu
  tiled_experts.cu
  tiled_product.cu
  wide_product.cu)
# The static runtime looks for the driver only when it is used, so the library also loads where there is none.
target_link_libraries(trelliq PRIVATE CUDA::cudart_static)
