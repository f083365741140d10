treadle_sources(api.cpp kernels.cpp weight.cpp)
treadle_cpu_sources(cpu/dequantize.cpp cpu/expand.cpp cpu/few_rows.cpp cpu/packed.cpp)
add_subdirectory(cuda)
add_subdirectory(trellis)
