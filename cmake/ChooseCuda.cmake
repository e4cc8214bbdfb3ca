# Sets TRELLIQ_WITH_CUDA and, if it is true, enables the language for the chosen architectures.
set(architectures auto)
if(NOT "$ENV{TRELLIQ_CUDA_ARCHITECTURES}" STREQUAL "")
  set(architectures "$ENV{TRELLIQ_CUDA_ARCHITECTURES}")
endif()
set(TRELLIQ_CUDA_ARCHITECTURES "${architectures}" CACHE STRING
    "auto for this machine's GPUs, none for the CPU alone, or a list such as 86;89;120")
string(REGEX REPLACE "[, ]+" ";" architectures "${TRELLIQ_CUDA_ARCHITECTURES}")
string(REPLACE "." "" architectures "${architectures}")

set(TRELLIQ_WITH_CUDA FALSE)
if(architectures STREQUAL "auto")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE found RESULT_VARIABLE failed ERROR_QUIET)
  set(architectures "")
  if(NOT failed)
    string(REPLACE "." "" found "${found}")
    string(REGEX MATCHALL "[0-9]+" architectures "${found}")
    list(FILTER architectures INCLUDE REGEX "^([89].|...)$")
    list(REMOVE_DUPLICATES architectures)
  endif()
endif()
if(NOT architectures OR architectures STREQUAL "none")
  message(STATUS "Trelliq: building for the CPU alone")
  return()
endif()

foreach(architecture IN LISTS architectures)
  if(NOT architecture MATCHES "^([89][0-9]|[1-9][0-9][0-9])[af]?(-real|-virtual)?$")
    message(FATAL_ERROR "TRELLIQ_CUDA_ARCHITECTURES has '${architecture}'. Give auto, none, or compute "
                        "capabilities from 80 up, such as 86;89;120.")
  endif()
endforeach()

# A GPU without a toolkit is an error, not a CPU build: pip hides warnings, and the user would only see a slow engine.
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda /opt/cuda
               PATH_SUFFIXES bin)
  if(NOT CMAKE_CUDA_COMPILER)
    message(FATAL_ERROR "Building for this GPU needs nvcc, which was not found. Install the CUDA toolkit (12.8 or "
                        "later), or set TRELLIQ_CUDA_ARCHITECTURES=none to build for the CPU alone.")
  endif()
endif()
# Hopper's warpgroup instructions exist only in its own variant, whose code runs on nothing later.
list(TRANSFORM architectures REPLACE "^90(-real)?$" "90a-real")
set(CMAKE_CUDA_ARCHITECTURES ${architectures})
set(CMAKE_CUDA_STANDARD 20)
enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Debian 12's doesn't know that nvcc has C++20.
  string(APPEND CMAKE_CUDA_FLAGS " -std=c++20")
endif()
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  message(FATAL_ERROR "${CMAKE_CUDA_COMPILER} is CUDA ${CMAKE_CUDA_COMPILER_VERSION}. Install 12.8 or later, or set "
                      "TRELLIQ_CUDA_ARCHITECTURES=none to build for the CPU alone.")
endif()
# With two toolkits installed, CMake may otherwise pair this compiler with the other one's runtime.
list(PREPEND CMAKE_LIBRARY_PATH ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
find_package(CUDAToolkit REQUIRED)
set(TRELLIQ_WITH_CUDA TRUE)
message(STATUS "Trelliq: building for CUDA architectures ${architectures}")
