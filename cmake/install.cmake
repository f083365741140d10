# Installs the library, its headers, and what find_package and pkg-config read. Those name every
# folder relative to themselves, so the installed tree can be moved.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS treadle treadle_cpp EXPORT treadle INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/treadle TYPE INCLUDE)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/licenses/treadle)

# A release serves every program written for an earlier one of its major version.
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/treadle)
write_basic_package_version_file(treadle-config-version.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT treadle NAMESPACE treadle:: FILE treadle-targets.cmake DESTINATION ${package_folder})
install(FILES cmake/treadle-config.cmake ${PROJECT_BINARY_DIR}/treadle-config-version.cmake
  DESTINATION ${package_folder})

file(RELATIVE_PATH headers_from_library
  ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/treadle.pc.in treadle.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/treadle.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
