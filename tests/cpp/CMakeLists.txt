find_package(GTest REQUIRED)
find_package(Threads REQUIRED)

# Tests of the library's internals.
file(GLOB internal_tests CONFIGURE_DEPENDS internal/*_test.cpp)
add_executable(treadle_internal_tests ${internal_tests})
treadle_compile_as_one(treadle_internal_tests)
target_link_libraries(treadle_internal_tests PRIVATE
  "$<LINK_LIBRARY:WHOLE_ARCHIVE,treadle_internal>" GTest::gmock_main)
target_compile_options(treadle_internal_tests PRIVATE $<$<CONFIG:Release>:-O1>)  # quicker to compile
add_test(NAME internal COMMAND treadle_internal_tests)

# The vector vocabulary. Its probes are linked after the common code and plainest first, for the
# reason that cmake/cpu.cmake gives.
add_executable(treadle_vector_tests vectors/vectors_test.cpp
  ${PROJECT_SOURCE_DIR}/src/core/device.cpp ${PROJECT_SOURCE_DIR}/src/cpu/device.cpp)
treadle_compile_as_one(treadle_vector_tests)
target_link_libraries(treadle_vector_tests PRIVATE treadle_settings GTest::gtest_main)
foreach(isa IN LISTS TREADLE_CPU_SETS)
  add_library(treadle_${isa}_probe OBJECT vectors/probe.cpp ${PROJECT_SOURCE_DIR}/src/cpu/convert.cpp)
  treadle_use_instruction_set(treadle_${isa}_probe ${isa})
  treadle_compile_as_one(treadle_${isa}_probe)
  target_link_libraries(treadle_vector_tests PRIVATE treadle_${isa}_probe)
endforeach()
add_test(NAME vectors COMMAND treadle_vector_tests)

# The GPU's tile verbs. Turing's PTX lets any GPU run their stand-ins for newer instructions.
function(treadle_tile_tests name source)
  add_executable(treadle_${name}_tests tiles/${source})
  target_link_libraries(treadle_${name}_tests PRIVATE treadle_settings GTest::gtest_main)
  target_compile_options(treadle_${name}_tests PRIVATE -Xcompiler=-O0)  # quicker to compile
  foreach(code IN LISTS ARGN)
    string(REPLACE sm_ compute_ virtual ${code})
    target_compile_options(treadle_${name}_tests PRIVATE -gencode=arch=${virtual},code=${code})
  endforeach()
  add_test(NAME ${name} COMMAND treadle_${name}_tests)
endfunction()
if(TREADLE_WITH_CUDA)
  treadle_tile_tests(tile tiles_test.cu ${TREADLE_GPU_CODE})
  treadle_tile_tests(turing_tile tiles_test.cu compute_75)
  treadle_tile_tests(hopper_tile hopper_tiles_test.cu sm_90a)
  target_compile_definitions(treadle_turing_tile_tests PRIVATE TREADLE_TURING_CODE)
endif()

# Programs that see only what a user does: the public headers and the shared library. They find it
# by a relative path, so that they can be carried to another machine.
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

add_executable(treadle_abi_tests
  abi/operations.cpp abi/c_api_test.cpp abi/cpp_api_test.cpp abi/threads_test.cpp)
target_link_libraries(treadle_abi_tests PRIVATE treadle GTest::gmock_main Threads::Threads)
target_compile_options(treadle_abi_tests PRIVATE -O0)  # quicker to compile
if(TREADLE_WITH_CUDA)
  target_sources(treadle_abi_tests PRIVATE abi/gpu_test.cpp)
  target_include_directories(treadle_abi_tests SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(treadle_abi_tests PRIVATE ${TREADLE_CUDART} ${CMAKE_DL_LIBS})
endif()
treadle_compile_as_one(treadle_abi_tests)
add_test(NAME abi COMMAND treadle_abi_tests)

# The rest is about the library as it ships.
if(TREADLE_SANITIZE)
  return()
endif()

add_subdirectory(manual)

if(LINUX)
  add_test(NAME linkage COMMAND ${CMAKE_COMMAND}
    -DLIBRARY=$<TARGET_FILE:treadle> -DHEADER=${PROJECT_SOURCE_DIR}/include/treadle/treadle.h
    -DNM=${CMAKE_NM} -DREADELF=${CMAKE_READELF} -P ${CMAKE_CURRENT_SOURCE_DIR}/abi/linkage.cmake)
endif()
