cmake_minimum_required(VERSION 3.25)

# The C header holds the version.
file(STRINGS include/treadle/treadle.h version_lines REGEX "^#define TREADLE_VERSION_")
string(REGEX MATCHALL "[0-9]+" version_parts "${version_lines}")
list(JOIN version_parts . version)
project(treadle VERSION ${version} LANGUAGES C CXX)

option(TREADLE_CUDA "Build the GPU kernels, if nvcc is found" ON)
option(TREADLE_PYTHON "Build the Python module, and copy it and the library to python/treadle" OFF)
option(TREADLE_TESTS "Build the C++ tests" OFF)
option(TREADLE_INSTALL "Give `cmake --install` the library and its headers" ${PROJECT_IS_TOP_LEVEL})
option(TREADLE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(TREADLE_FUZZ "With TREADLE_SANITIZE and TREADLE_TESTS, build for libFuzzer" OFF)
option(TREADLE_WERROR "Treat compiler warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
else()
  include(cmake/subproject.cmake)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${TREADLE_WERROR})
add_compile_options(
  "$<$<COMPILE_LANG_AND_ID:CXX,GNU,Clang,AppleClang>:-Wall;-Wextra;-Wno-missing-field-initializers>")

if(TREADLE_SANITIZE)
  include(cmake/sanitize.cmake)
endif()

# What every source file of the library is compiled with.
add_library(treadle_settings INTERFACE)
target_compile_options(treadle_settings INTERFACE ${TREADLE_COVERAGE})
target_include_directories(treadle_settings INTERFACE include src)
target_compile_definitions(treadle_settings INTERFACE
  TREADLE_BUILDING TREADLE_VERSION_STRING="${PROJECT_VERSION}")

# The library with its internals visible, which the C++ tests link too.
add_library(treadle_internal STATIC)
target_link_libraries(treadle_internal PUBLIC treadle_settings)

function(treadle_sources)
  target_sources(treadle_internal PRIVATE ${ARGN})
  treadle_compile_together(treadle_internal portable ${ARGN})
endfunction()

include(cmake/together.cmake)
include(cmake/cpu.cmake)
include(cmake/cuda.cmake)
target_sources(treadle_internal PRIVATE src/abi/linear.cpp)
foreach(folder core cpu cuda attention cache glu hadamard matmul merge norm quantized rope)
  add_subdirectory(src/${folder})
endforeach()

add_library(treadle SHARED src/abi/library.cpp)
add_library(treadle::treadle ALIAS treadle)
target_link_libraries(treadle PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,treadle_internal>")
target_include_directories(treadle PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
if(LINUX AND NOT TREADLE_SANITIZE)  # whose runtime comes with the program
  target_link_options(treadle PRIVATE
    LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/abi/exports.map LINKER:--no-undefined)
endif()
if(NOT SKBUILD)  # a wheel cannot hold links
  set_target_properties(treadle PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
endif()

# The same library for users of treadle.hpp, which needs C++20 where treadle.h does not.
add_library(treadle_cpp INTERFACE)
add_library(treadle::cpp ALIAS treadle_cpp)
set_target_properties(treadle_cpp PROPERTIES EXPORT_NAME cpp)
target_link_libraries(treadle_cpp INTERFACE treadle)
target_compile_features(treadle_cpp INTERFACE cxx_std_20)

if(TREADLE_INSTALL)
  include(cmake/install.cmake)
endif()

if(TREADLE_PYTHON)
  add_subdirectory(python)
endif()

if(TREADLE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/fuzz)
endif()

if(TREADLE_TESTS AND NOT TREADLE_SANITIZE)
  add_subdirectory(tests/compatibility)
  add_subdirectory(tests/install)
  add_subdirectory(examples)
  include(cmake/lint.cmake)
endif()
