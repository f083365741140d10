treadle_sources(api.cpp arguments.cpp inputs.cpp kernels.cpp options.cpp cpu/schedule.cpp)
treadle_cpu_sources(cpu/tiled.cpp)
treadle_cuda_sources(BATCH tiled cuda/tiled.cu)
treadle_cuda_sources(sm90/plan.cpp)
treadle_sm90_sources(BATCH attention sm90/queue.cu sm90/d32.cu sm90/d64.cu sm90/d96.cu sm90/d128.cu
  sm90/d192.cu sm90/d256.cu sm90/general.cu)
treadle_cuda_sources(decode/plan.cpp decode/launch.cu)
add_subdirectory(backward)
add_subdirectory(probs)
treadle_cuda_sources(BATCH attention sm80/plan.cpp sm80/plain.cu sm80/general.cu)
treadle_cuda_sources(sm80/tight.cu)
set_property(SOURCE sm80/tight.cu TARGET_DIRECTORY treadle_internal APPEND
  PROPERTY COMPILE_OPTIONS -Xptxas=--disable-warnings)
