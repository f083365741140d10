# Each v* folder holds a release's C header and callers that were written for it. It is never edited.

function(treadle_frozen_caller name source)
  add_executable(treadle_${name} ${source})
  target_link_libraries(treadle_${name} PRIVATE treadle)
  target_compile_options(treadle_${name} PRIVATE -O0 -Wall -Wextra)
  set_target_properties(treadle_${name} PROPERTIES
    C_STANDARD 99 C_EXTENSIONS OFF EXPORT_COMPILE_COMMANDS OFF)
  add_test(NAME ${name} COMMAND treadle_${name})
endfunction()

file(GLOB releases CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} v[0-9]*)
foreach(release IN LISTS releases)
  # A program that was built then runs with today's library.
  treadle_frozen_caller(${release}_binary ${release}/caller.c)
  target_include_directories(treadle_${release}_binary BEFORE PRIVATE ${release})

  # Its source builds with today's headers.
  treadle_frozen_caller(${release}_c_source ${release}/caller.c)
  treadle_frozen_caller(${release}_cpp_source ${release}/caller.cpp)
endforeach()
