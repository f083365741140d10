# Decides what clang-tidy finds in the compilation database.

# CPU kernels are checked for the widest instruction set alone. Only the headers of src/cpu differ
# between the sets, and the vector tests' probes include those once for each.
foreach(isa IN LISTS TREADLE_CPU_SETS)
  set_target_properties(treadle_${isa} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endforeach()
list(GET TREADLE_CPU_SETS -1 widest_set)
get_target_property(kernels treadle_${widest_set} SOURCES)
add_library(treadle_cpu_kernels OBJECT EXCLUDE_FROM_ALL ${kernels})  # never built
treadle_use_instruction_set(treadle_cpu_kernels ${widest_set})

# The kernels of one folder reuse private names, so a batch takes at most one file from each.
foreach(kernel IN LISTS kernels)
  cmake_path(GET kernel PARENT_PATH folder)
  if(NOT folder STREQUAL previous_folder)
    set(batch 0)
  endif()
  treadle_compile_together(treadle_cpu_kernels ${batch} ${kernel})
  math(EXPR batch "${batch} + 1")
  set(previous_folder ${folder})
endforeach()

# A GPU kernel's .h files are plain C++, but often only .cu files include them, which clang-tidy
# cannot parse. This target is never built: it puts them in the compilation database.
if(TREADLE_WITH_CUDA)
  file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src src/*.h)
  list(FILTER headers INCLUDE REGEX "(^|/)(cuda|sm[0-9]+)/")
  list(TRANSFORM headers REPLACE ".+" "#include \"\\0\"\n")
  list(JOIN headers "" includes)
  file(CONFIGURE OUTPUT shared_headers.cpp CONTENT "${includes}")
  add_library(treadle_shared_headers OBJECT EXCLUDE_FROM_ALL
    ${PROJECT_BINARY_DIR}/shared_headers.cpp)
  target_link_libraries(treadle_shared_headers PRIVATE treadle_settings)
endif()

# Batches are compiled from the build folder, where clang-tidy then looks for its settings.
configure_file(tests/cpp/.clang-tidy tests/cpp/.clang-tidy COPYONLY)
