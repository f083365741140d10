treadle_sources(cache.cpp device.cpp error.cpp overlap.cpp tensor.cpp)
