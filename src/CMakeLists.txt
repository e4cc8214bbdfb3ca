add_library(trelliq STATIC
  api/bench.cpp
  api/cache.cpp
  api/convert.cpp
  api/cursor.cpp
  api/drafter.cpp
  api/engine.cpp
  api/evaluate.cpp
  api/fit.cpp
  api/generation.cpp
  api/media.cpp
  api/memory_plan.cpp
  api/model.cpp
  api/model_info.cpp
  api/tower_plan.cpp
  api/writer.cpp
  backends/algebra.cpp
  backends/arena.cpp
  backends/backend.cpp
  backends/cache_format.cpp
  backends/cpu/attention_ops.cpp
  backends/cpu/cache_layout.cpp
  backends/cpu/cpu_algebra.cpp
  backends/cpu/cpu_backend.cpp
  backends/cpu/cpu_encoder.cpp
  backends/cpu/cpu_runner.cpp
  backends/cpu/delta_net_op.cpp
  backends/cpu/experts_op.cpp
  backends/cpu/kernels_portable.cpp
  backends/cpu/packed_matrix.cpp
  backends/cpu/routing.cpp
  backends/cpu/row_ops.cpp
  backends/cpu/sampler.cpp
  backends/cpu/state_layout.cpp
  backends/cpu/tower_ops.cpp
  backends/cpu/trellis_search.cpp
  backends/cpu/workspace.cpp
  checkpoint/checkpoint.cpp
  checkpoint/config.cpp
  checkpoint/embedding_codec.cpp
  checkpoint/exl3.cpp
  checkpoint/file.cpp
  checkpoint/fp8.cpp
  checkpoint/json.cpp
  checkpoint/matrix.cpp
  checkpoint/output_file.cpp
  checkpoint/safetensors.cpp
  checkpoint/tensor.cpp
  checkpoint/tensor_writer.cpp
  checkpoint/transpose.cpp
  checkpoint/vocabulary.cpp
  core/host_memory.cpp
  core/text.cpp
  core/thread_pool.cpp
  core/unicode.cpp
  engine/banned_strings.cpp
  engine/constraint_pool.cpp
  engine/depth_policy.cpp
  engine/draft_pass.cpp
  engine/draft_planner.cpp
  engine/engine_loop.cpp
  engine/job.cpp
  engine/landmarks.cpp
  engine/mailbox.cpp
  engine/media_keys.cpp
  engine/media_layout.cpp
  engine/ngram.cpp
  engine/page_pool.cpp
  engine/page_tiers.cpp
  engine/paired_runner.cpp
  engine/prefix_index.cpp
  engine/reply.cpp
  engine/reply_text.cpp
  engine/sampler.cpp
  engine/sampler_settings.cpp
  engine/scheduler.cpp
  engine/snapshot_plan.cpp
  engine/state_pool.cpp
  engine/step_room.cpp
  engine/validation.cpp
  engine/window_pages.cpp
  media/digest.cpp
  media/media_cache.cpp
  media/processor.cpp
  media/resize.cpp
  media/sizing.cpp
  media/tower.cpp
  models/blocks.cpp
  models/families/experts.cpp
  models/families/gemma3.cpp
  models/families/hybrid.cpp
  models/families/llama.cpp
  models/families/mistral.cpp
  models/families/mistral3.cpp
  models/families/mixtral.cpp
  models/families/qwen2.cpp
  models/families/qwen2_5_vl.cpp
  models/families/qwen3.cpp
  models/families/qwen3_5.cpp
  models/families/qwen3_moe.cpp
  models/families/qwen3_next.cpp
  models/families/qwen3_vl.cpp
  models/families/towers.cpp
  models/lower.cpp
  models/lower_tower.cpp
  models/program.cpp
  models/program_builder.cpp
  models/registry.cpp
  models/rope.cpp
  models/synthetic.cpp
  models/weight_reader.cpp
  quantize/allocation.cpp
  quantize/attention_gradient.cpp
  quantize/block_ldl.cpp
  quantize/channel_scales.cpp
  quantize/delta_gradient.cpp
  quantize/dense_weights.cpp
  quantize/embedding_quantizer.cpp
  quantize/expert_rows.cpp
  quantize/experts_gradient.cpp
  quantize/experts_quantizer.cpp
  quantize/gain.cpp
  quantize/gradients.cpp
  quantize/layout.cpp
  quantize/ldlq.cpp
  quantize/matrix_quantizer.cpp
  quantize/metadata.cpp
  quantize/model_quantizer.cpp
  quantize/moments.cpp
  quantize/probe.cpp
  quantize/rotation.cpp
  quantize/segments.cpp
  quantize/shaping.cpp
  quantize/source.cpp
  quantize/store.cpp
  quantize/survey.cpp
  quantize/text_rows.cpp
  quantize/work_folder.cpp
  quantize/workshop.cpp)
add_library(trelliq::trelliq ALIAS trelliq)
trelliq_internal_target(trelliq)
target_compile_features(trelliq PUBLIC cxx_std_20)
target_include_directories(trelliq PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(trelliq PRIVATE Threads::Threads)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_sources(trelliq PRIVATE backends/cpu/kernels_avx2.cpp backends/cpu/kernels_avx512.cpp)
  set_source_files_properties(backends/cpu/kernels_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(backends/cpu/kernels_avx512.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mfma")
  # Sanitized kernels that aren't fully optimized make the tests several times slower.
  if(TRELLIQ_SANITIZE MATCHES address)
    set_property(SOURCE backends/cpu/kernels_avx2.cpp backends/cpu/kernels_avx512.cpp APPEND PROPERTY COMPILE_OPTIONS -O2)
  endif()
endif()

if(TRELLIQ_WITH_CUDA)
  add_subdirectory(backends/cuda)
else()
  target_sources(trelliq PRIVATE backends/cuda/without_cuda.cpp)
endif()
