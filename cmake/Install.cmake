include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/trelliq)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME library)
install(TARGETS trelliq EXPORT trelliq-targets)
install(DIRECTORY include/trelliq TYPE INCLUDE)
install(EXPORT trelliq-targets NAMESPACE trelliq:: DESTINATION ${package_dir})
configure_package_config_file(cmake/trelliq-config.cmake.in trelliq-config.cmake INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(trelliq-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/trelliq-config.cmake ${PROJECT_BINARY_DIR}/trelliq-config-version.cmake
        DESTINATION ${package_dir})
