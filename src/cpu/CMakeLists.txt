treadle_sources(device.cpp)
