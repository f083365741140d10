treadle_sources(angles.cpp cache.cpp device.cpp error.cpp overlap.cpp tensor.cpp)
