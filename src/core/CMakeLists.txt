treadle_sources(device.cpp error.cpp overlap.cpp tensor.cpp)
