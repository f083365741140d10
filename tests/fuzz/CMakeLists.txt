find_package(GTest REQUIRED)

add_library(treadle_trial STATIC
  arena.cpp attention.cpp call.cpp products.cpp rowwise.cpp tensors.cpp trial.cpp)
target_link_libraries(treadle_trial PUBLIC treadle)

# It describes GPUs of its own, which takes the internal context. `make pack` leaves it behind.
add_executable(treadle_random_calls random_calls_test.cpp ${PROJECT_SOURCE_DIR}/src/core/device.cpp)
target_link_libraries(treadle_random_calls PRIVATE treadle_trial treadle_settings GTest::gtest_main)
add_test(NAME random_calls COMMAND treadle_random_calls)

foreach(target treadle_trial treadle_random_calls)
  treadle_compile_as_one(${target})
  target_compile_options(${target} PRIVATE -O0)  # quicker to compile
endforeach()

# Other builds list the file for clang-tidy alone.
if(TREADLE_FUZZ)
  add_executable(treadle_fuzzer fuzzer.cpp)
  target_link_options(treadle_fuzzer PRIVATE -fsanitize=fuzzer)
else()
  add_library(treadle_fuzzer OBJECT EXCLUDE_FROM_ALL fuzzer.cpp)
endif()
target_link_libraries(treadle_fuzzer PRIVATE treadle_trial)
