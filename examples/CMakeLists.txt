# The compiled examples, as the tests build them. Each finds the library by a relative path, in the
# build folder and in what `make pack` lays out.
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_BUILD_RPATH $ORIGIN/../../python/treadle)

add_subdirectory(decoder)
set_source_files_properties(decoder/checkpoint.cpp DIRECTORY decoder
  PROPERTIES COMPILE_OPTIONS -O0)  # quicker to compile

add_executable(treadle_attention_example attention.c)
target_link_libraries(treadle_attention_example PRIVATE treadle::treadle)
set_target_properties(treadle_attention_example PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(treadle_attention_example PRIVATE -Wall -Wextra -pedantic)
add_test(NAME attention_example COMMAND treadle_attention_example)
set_tests_properties(attention_example PROPERTIES
  PASS_REGULAR_EXPRESSION "^tiled_[a-z0-9]+: 1 10 2 20 4 40\n$")
