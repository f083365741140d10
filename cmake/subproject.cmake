# Keeps the kernels right and fast whatever a parent project has set. All of it ends with Treadle's
# folder, so the parent's own targets are untouched.

# A parent with no build type would get kernels with no optimisation.
add_compile_options($<$<CONFIG:>:-O3>)

# Masks are infinities, and NaN must propagate.
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU,Clang,AppleClang>:-fno-fast-math>)
string(REGEX REPLACE "--?use_fast_math" "" CMAKE_CUDA_FLAGS "${CMAKE_CUDA_FLAGS}")

# Kernels reuse private names, and each has its own instruction set or GPU architectures.
set(CMAKE_UNITY_BUILD OFF)
set(CMAKE_CUDA_SEPARABLE_COMPILATION OFF)
