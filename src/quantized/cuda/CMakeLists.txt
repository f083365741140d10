treadle_sources(pieces.cpp)
treadle_cuda_sources(BATCH weights dequantize.cu expanded.cpp)
add_subdirectory(few_rows)
