find_package(GTest REQUIRED)

# Tests of the library's internals.
file(GLOB internal_tests CONFIGURE_DEPENDS internal/*_test.cpp)
add_executable(treadle_internal_tests ${internal_tests})
target_link_libraries(treadle_internal_tests PRIVATE
  "$<LINK_LIBRARY:WHOLE_ARCHIVE,treadle_internal>" GTest::gmock_main)
add_test(NAME internal COMMAND treadle_internal_tests)
