find_package(GTest REQUIRED)

add_executable(trelliq_tests
  checkpoint_test.cpp
  config_test.cpp
  conformance_test.cpp
  core_test.cpp
  engine_test.cpp
  ops_test.cpp
  reply_test.cpp
  reuse_test.cpp
  safetensors_test.cpp
  sampling_test.cpp
  stress_test.cpp
  support/files.cpp
  support/programs.cpp
  support/reference.cpp
  support/reference_sampling.cpp
  text_test.cpp
  vectors_test.cpp)
trelliq_internal_target(trelliq_tests)
target_include_directories(trelliq_tests PRIVATE .)
target_link_libraries(trelliq_tests PRIVATE trelliq GTest::gmock GTest::gtest_main)
set_source_files_properties(support/files.cpp PROPERTIES COMPILE_DEFINITIONS TRELLIQ_CHECKOUT="${PROJECT_SOURCE_DIR}")
if(TRELLIQ_WITH_CUDA)
  target_sources(trelliq_tests PRIVATE support/unpack.cu)
  target_compile_definitions(trelliq_tests PRIVATE TRELLIQ_WITH_CUDA)
endif()

include(GoogleTest)
gtest_discover_tests(trelliq_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)

if(NOT TRELLIQ_SANITIZE)
  add_test(NAME InstalledPackage.BuildsAndRunsTheExample
    COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/cpp
            -DCOMPILER=${CMAKE_CXX_COMPILER} -DFIXTURES=${PROJECT_SOURCE_DIR}/../shared/fixtures
            -P ${CMAKE_CURRENT_SOURCE_DIR}/installed_package.cmake)
endif()
