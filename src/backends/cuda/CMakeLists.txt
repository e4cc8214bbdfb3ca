set(sources
  block_kernels.cu
  borrowed_experts.cpp
  broad_prompts.cu
  cache_memory.cpp
  cuda_algebra.cpp
  cuda_backend.cpp
  cuda_encoder.cpp
  cuda_runner.cpp
  dense_product.cu
  device_program.cpp
  draw_tables.cpp
  host_tier.cpp
  packing.cu
  plan.cpp
  plan_attention.cpp
  plan_values.cpp
  pooled_product.cu
  product_inputs.cu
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
  tower_attention.cu
  tower_plan.cpp
  tower_rows.cu
  trellis_search.cu
  wide_attention.cu
  wide_product.cu
  work_split.cpp)
target_sources(trelliq PRIVATE ${sources})
# Kernels take their time in code generation, and are quicker built side by side.
list(FILTER sources INCLUDE REGEX "\\.cu$")
set_source_files_properties(${sources} TARGET_DIRECTORY trelliq PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# Without contraction, an input has the same bits in each copy of the code that prepares it.
set_source_files_properties(step_kernel.cu TARGET_DIRECTORY trelliq PROPERTIES COMPILE_OPTIONS -fmad=false)
# The static runtime looks for the driver only when it is used, so the library also loads where there is none.
target_link_libraries(trelliq PRIVATE CUDA::cudart_static)
