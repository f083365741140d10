# Another project uses Treadle in each way that docs/install.md gives.

if(TREADLE_INSTALL AND LINUX)
  foreach(way find_package pkg_config add_subdirectory)
    add_test(NAME ${way} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/consume.sh ${way} ${PROJECT_BINARY_DIR})
    set_tests_properties(${way} PROPERTIES LABELS install
      ENVIRONMENT "CMAKE=${CMAKE_COMMAND};CC=${CMAKE_C_COMPILER};CXX=${CMAKE_CXX_COMPILER}")
  endforeach()
  set_tests_properties(add_subdirectory PROPERTIES COST 100)  # the longest test starts first
endif()
