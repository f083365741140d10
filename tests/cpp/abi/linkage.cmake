# The library exports exactly the functions that the header declares, and needs no GPU library and
# no framework in order to load.

file(READ ${HEADER} header)
string(REGEX MATCHALL "\nTREADLE_API [^(\n]+" declared "${header}")
list(TRANSFORM declared REPLACE "^.* " "")
list(SORT declared)

execute_process(COMMAND ${NM} --dynamic --defined-only ${LIBRARY}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^ \n]+\n" exported "${symbols}")
list(TRANSFORM exported STRIP)
list(SORT exported)
if(NOT declared OR NOT declared STREQUAL exported)
  message(FATAL_ERROR "The header declares\n${declared}\nbut the library exports\n${exported}")
endif()

execute_process(COMMAND ${READELF} --dynamic ${LIBRARY}
  OUTPUT_VARIABLE dynamic COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "NEEDED[^\n]+" needed "${dynamic}")
list(FILTER needed EXCLUDE REGEX
  "\\[(ld-linux|lib(c|m|dl|rt|pthread|stdc\\+\\+|c\\+\\+|gcc_s|g?omp|[atl]san|ubsan)\\.so)")
if(needed)
  message(FATAL_ERROR "The library needs more than the compiler's runtime: ${needed}")
endif()
