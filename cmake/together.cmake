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

# Has a batch of the library include the .cu files that `variable` lists, and puts the batch's own
# file there instead. CMake's unity builds know CUDA only from 3.31 on.
function(treadle_include_in_batch batch variable)
  set(file ${PROJECT_BINARY_DIR}/batches/${batch}.cu)
  get_target_property(lines treadle_internal batch_${batch})
  if(NOT lines)
    file(GENERATE OUTPUT ${file} CONTENT "$<TARGET_PROPERTY:treadle_internal,batch_${batch}>")
  endif()
  foreach(source IN LISTS ${variable})
    set_property(TARGET treadle_internal APPEND_STRING PROPERTY batch_${batch}
      "#include \"${CMAKE_CURRENT_SOURCE_DIR}/${source}\"\n")
  endforeach()
  set(${variable} ${file} PARENT_SCOPE)
endfunction()
