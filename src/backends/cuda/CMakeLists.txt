target_sources(trelliq PRIVATE
  cuda_backend.cpp
  cuda_runner.cpp
  device_program.cpp
  packing.cu
  plan.cpp
  row_kernels.cu
  runtime.cpp
  sampling.cu
  step_kernel.cu
  step_tables.cpp
  tiled_attention.cu
  tiled_product.cu)
# The static runtime looks for the driver only when it is used, so the library also loads where there is none.
target_link_libraries(trelliq PRIVATE CUDA::cudart_static)
