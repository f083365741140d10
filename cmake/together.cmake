# Compiles small files in batches. Most of the time that the compiler and clang-tidy spend on one
# goes on the standard library's and GoogleTest's headers. A batch's files share their unnamed
# namespaces, so they must not reuse a private name.

function(treadle_compile_together target batch)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # Clang's analyzer enters included files only from one with UnifiedSource in its name.
  set_property(SOURCE ${ARGN} TARGET_DIRECTORY ${target} PROPERTY UNITY_GROUP UnifiedSource_${batch})
endfunction()

# All files of a target.
function(treadle_compile_as_one target)
  get_target_property(sources ${target} SOURCES)
  treadle_compile_together(${target} all ${sources})
endfunction()
