treadle_sources(device.cpp scratch.cpp threads.cpp)
treadle_cpu_sources(convert.cpp)
