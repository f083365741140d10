treadle_sources(pieces.cpp)
treadle_cuda_sources(dequantize.cu expanded.cpp)
add_subdirectory(few_rows)
