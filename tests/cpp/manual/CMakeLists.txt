# The manual's C and C++, taken from the pages themselves, and its support table.
# tests/python/test_manual.py has the rest.
set(docs ${PROJECT_SOURCE_DIR}/docs)

# Writes `file` from the page's block of code that opens with `first_line`.
function(treadle_extract_example file page first_line)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${docs}/${page})
  file(READ ${docs}/${page} text)
  if(NOT text MATCHES "```[a-z]+\n(${first_line}\n[^`]*)```")
    message(FATAL_ERROR "${page} has no example that opens with ${first_line}")
  endif()
  set(source "${CMAKE_MATCH_1}")
  file(CONFIGURE OUTPUT ${file} CONTENT "@source@" @ONLY)
endfunction()

function(treadle_documented_program name extension first_line expected_output)
  treadle_extract_example(${name}.${extension} c-api.md "${first_line}")
  add_executable(treadle_${name} ${CMAKE_CURRENT_BINARY_DIR}/${name}.${extension})
  target_link_libraries(treadle_${name} PRIVATE treadle)
  set_target_properties(treadle_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_test(NAME ${name} COMMAND treadle_${name})
  set_tests_properties(${name} PROPERTIES PASS_REGULAR_EXPRESSION "${expected_output}")
endfunction()

# Building the C example also shows that treadle.h is strict C99, and that no struct has padding.
treadle_documented_program(c_example c "#include <stdio.h>" "^5 -1 -2 0\n$")
set_target_properties(treadle_c_example PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(treadle_c_example PRIVATE -Wall -Wextra -Wpadded -pedantic -Werror)

treadle_documented_program(cpp_example cpp "#include <iostream>" "^[a-z0-9_]+: 1 2\n$")
target_compile_options(treadle_cpp_example PRIVATE
  -Wmissing-field-initializers -Wshadow -Wconversion -pedantic -Werror)

if(TREADLE_WITH_CUDA)
  treadle_documented_program(gpu_example cpp "#include <cuda_runtime_api.h>" "^5 -1 -2 0\n$")
  set_tests_properties(gpu_example PROPERTIES SKIP_REGULAR_EXPRESSION "There is no GPU")
  target_compile_options(treadle_gpu_example PRIVATE -O0)  # quicker to compile
  target_include_directories(treadle_gpu_example SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(treadle_gpu_example PRIVATE ${TREADLE_CUDART} Threads::Threads ${CMAKE_DL_LIBS})
endif()

# The kernel of adding-a-kernel.md, outside any table, which kernel_test.cpp runs.
treadle_extract_example(dense.cpp adding-a-kernel.md "// src/glu/cpu/dense.cpp")
add_library(treadle_documented_kernel OBJECT ${CMAKE_CURRENT_BINARY_DIR}/dense.cpp)
treadle_use_instruction_set(treadle_documented_kernel baseline)
set_target_properties(treadle_documented_kernel PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

add_executable(treadle_manual_check calls.cpp kernel_test.cpp support_test.cpp)
target_link_libraries(treadle_manual_check PRIVATE
  "$<LINK_LIBRARY:WHOLE_ARCHIVE,treadle_internal>" treadle_documented_kernel GTest::gtest_main)
target_compile_options(treadle_manual_check PRIVATE -O0)
add_test(NAME manual COMMAND treadle_manual_check WORKING_DIRECTORY ${docs})
