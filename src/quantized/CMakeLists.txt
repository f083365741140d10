treadle_sources(kernels.cpp)
add_subdirectory(cuda)
