/* Linking Treadle brings its public headers, and none of what it is built with. */
#include <treadle/treadle.h>

#if __has_include("core/versioned.h")
#error "Treadle's private headers are on the include path"
#endif

#if defined(TREADLE_BUILDING) || defined(_OPENMP) || (defined(__OPTIMIZE__) && !defined(NDEBUG))
#error "Treadle's own compiler options have reached its user"
#endif
