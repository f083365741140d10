treadle_sources(kernels.cpp)
