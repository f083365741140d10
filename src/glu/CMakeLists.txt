treadle_sources(api.cpp kernels.cpp)
