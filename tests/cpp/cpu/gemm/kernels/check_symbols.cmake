# Of several copies of an inline function the linker keeps any one, perhaps one that uses
# instructions the CPU lacks. So a kernel object may offer the linker nothing but its table.
list(FILTER OBJECTS EXCLUDE REGEX "/generic/[^/]*$")
foreach(object IN LISTS OBJECTS)
  execute_process(COMMAND ${NM} --defined-only --extern-only --demangle ${object}
                  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
  set(kernel_set "[0-9a-f]+ [DR] moemesh::cpu::k[A-Za-z0-9]+(Kernels|Sequence)\n")
  if(NOT symbols MATCHES "${kernel_set}")
    message(SEND_ERROR "${object} defines no table of kernels")
  endif()
  # The sanitizers add a marker for the table and a pointer to the unwinder; neither is code.
  set(from_sanitizers "[0-9a-f]+ (B __odr_asan[^\n]*|V DW.ref.__gxx_personality_v0)\n")
  string(REGEX REPLACE "${kernel_set}|${from_sanitizers}" "" others "${symbols}")
  if(others)
    message(SEND_ERROR "${object} shares these symbols with other files:\n${others}")
  endif()
endforeach()
