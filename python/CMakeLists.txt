# The Python package's one extension module, which serves every Python from 3.11 on.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

add_library(treadle_native MODULE
  native/array.cpp native/call.cpp native/module.cpp
  native/attention.cpp native/hadamard.cpp native/products.cpp native/rowwise.cpp)
treadle_compile_as_one(treadle_native)
target_link_libraries(treadle_native PRIVATE treadle Python::Module)
target_compile_definitions(treadle_native PRIVATE Py_LIMITED_API=0x030B0000)
set_target_properties(treadle_native PROPERTIES
  PREFIX ""
  OUTPUT_NAME _native
  SUFFIX .abi3.so
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)

if(SKBUILD)
  if(LINUX)  # RPATH, unlike RUNPATH, wins over another Treadle on LD_LIBRARY_PATH
    target_link_options(treadle_native PRIVATE LINKER:--disable-new-dtags)
  endif()
  install(TARGETS treadle treadle_native LIBRARY DESTINATION treadle COMPONENT python)
  return()
endif()

# Completes the package in the checkout, from whichever build folder was built last. A sanitized
# module loads only where its runtime is preloaded, so it gets a package of its own.
set(package ${CMAKE_CURRENT_SOURCE_DIR}/treadle)
if(TREADLE_SANITIZE)
  set(package ${PROJECT_BINARY_DIR}/packages/treadle)
  set(copy_sources COMMAND ${CMAKE_COMMAND} -E rm -rf ${package}
    COMMAND ${CMAKE_COMMAND} -E copy_directory ${CMAKE_CURRENT_SOURCE_DIR}/treadle ${package})
endif()
add_custom_target(treadle_python ALL ${copy_sources}
  COMMAND ${CMAKE_COMMAND} -E copy_if_different
    $<TARGET_SONAME_FILE:treadle> $<TARGET_FILE:treadle_native> ${package}
  DEPENDS treadle treadle_native)
