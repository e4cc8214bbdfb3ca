target_sources(trelliq PRIVATE
  cache_memory.cpp
  cuda_backend.cpp
  cuda_runner.cpp
  device_program.cpp
  draw_tables.cpp
  packing.cu
  plan.cpp
  row_kernels.cu
  runtime.cpp
  sampling.cu
  step_kernel.cu
  step_tables.cpp
  tiled_attention.cu
  tiled_product.cu
  wide_product.cu)
# The static runtime looks for the driver only when it is used, so the library also loads where there is none.
target_link_libraries(trelliq PRIVATE CUDA::cudart_static)
