# A project that uses Treadle: the sources in TREADLE_SOURCE if that is set, else an installed copy.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES C CXX)

if(TREADLE_SOURCE)
  include(FetchContent)
  FetchContent_Declare(treadle SOURCE_DIR ${TREADLE_SOURCE})
  set(own_build_type "${CMAKE_BUILD_TYPE}")
  FetchContent_MakeAvailable(treadle)
  if(NOT CMAKE_BUILD_TYPE STREQUAL own_build_type OR CMAKE_CXX_STANDARD)
    message(FATAL_ERROR "Treadle has changed its parent's settings")
  endif()

  # An engine may have GPU code of its own, and ask for the language only now.
  if(CMAKE_CUDA_COMPILER)
    enable_language(CUDA)
    if(NOT CMAKE_CUDA_ARCHITECTURES)
      message(FATAL_ERROR "Treadle has left its parent with no default GPU architecture")
    endif()
  endif()
else()
  find_package(treadle 0.1 REQUIRED)
endif()

add_custom_target(callers)
function(add_caller language library)
  # Compiling these objects does not wait for the library.
  add_library(${language}_objects OBJECT ../../compatibility/v0.1/caller.${language} privacy.c)
  set_target_properties(${language}_objects PROPERTIES OPTIMIZE_DEPENDENCIES ON)
  target_link_libraries(${language}_objects PUBLIC ${library})
  add_dependencies(callers ${language}_objects)

  add_executable(${language}_caller)
  target_link_libraries(${language}_caller PRIVATE ${language}_objects)
endfunction()
add_caller(c treadle::treadle)
add_caller(cpp treadle::cpp)
