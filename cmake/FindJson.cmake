# Sets TRELLIQ_JSON_INCLUDE_DIRS. The library is header-only and private, so the installed package doesn't need it.
find_package(nlohmann_json 3.11 QUIET)
if(nlohmann_json_FOUND)
  get_target_property(TRELLIQ_JSON_INCLUDE_DIRS nlohmann_json::nlohmann_json INTERFACE_INCLUDE_DIRECTORIES)
  return()
endif()

# PyPI's nlohmann-json has the headers, but no CMake package.
find_path(TRELLIQ_JSON_INCLUDE_DIRS nlohmann/json.hpp PATH_SUFFIXES nlohmann_json/include NO_CACHE)
if(NOT TRELLIQ_JSON_INCLUDE_DIRS)
  message(FATAL_ERROR "nlohmann/json 3.11 or later was not found. Install it (Debian: nlohmann-json3-dev), or add "
                      "the site-packages folder that holds PyPI's nlohmann-json to CMAKE_PREFIX_PATH.")
endif()
