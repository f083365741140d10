# Compiles small files in batches. Most of the time that the compiler and clang-tidy spend on one
# goes on the standard library's and GoogleTest's headers. A batch's files share their unnamed
# namespaces, so they must not reuse a private name.

function(treadle_compile_together target batch)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # Clang's analyzer enters included files only from one with UnifiedSource in its name.
  set_property(SOURCE ${ARGN} TARGET_DIRECTORY ${target} PROPERTY UNITY_GROUP UnifiedSource_${batch})
endfunction()

# The library's host code has a batch of each kind for each folder directly under src.
function(treadle_compile_with_folder kind)
  file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR}/src ${CMAKE_CURRENT_SOURCE_DIR})
  string(REGEX MATCH "[^/]+" folder ${path})
  treadle_compile_together(treadle_internal ${folder}_${kind} ${ARGN})
endfunction()

# All files of a target, eight at a time.
function(treadle_compile_in_batches target)
  get_target_property(sources ${target} SOURCES)
  set(index 0)
  foreach(source IN LISTS sources)
    math(EXPR batch "${index} / 8")
    treadle_compile_together(${target} ${batch} ${source})
    math(EXPR index "${index} + 1")
  endforeach()
endfunction()
