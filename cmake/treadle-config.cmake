# Defines treadle::treadle and treadle::cpp. They need no other package, not even CUDA's.
include("${CMAKE_CURRENT_LIST_DIR}/treadle-targets.cmake")
