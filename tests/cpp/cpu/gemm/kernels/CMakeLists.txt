file(GLOB sources CONFIGURE_DEPENDS *.cpp)
moemesh_add_test(kernels ${sources})

add_test(NAME kernel_symbols
  COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} "-DOBJECTS=$<TARGET_OBJECTS:moemesh_kernels>"
          -P ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake)

set(MOEMESH_SIMDE OFF CACHE STRING
  "Test x86 kernels through SIMDe: OFF, MISSING (those that this CPU cannot run) or ALL")
set_property(CACHE MOEMESH_SIMDE PROPERTY STRINGS OFF MISSING ALL)
if(NOT MOEMESH_SIMDE MATCHES "^(OFF|MISSING|ALL)$")
  message(FATAL_ERROR "MOEMESH_SIMDE is '${MOEMESH_SIMDE}'; expected OFF, MISSING or ALL")
endif()
if(MOEMESH_SIMDE AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_subdirectory(simde)
endif()
