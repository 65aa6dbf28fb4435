# Runs the generator at build time. All that it writes lies under MOEMESH_GENERATED_DIR.
find_package(Python 3.9 REQUIRED COMPONENTS Interpreter)

set(MOEMESH_GENERATED_DIR ${PROJECT_BINARY_DIR}/generated CACHE INTERNAL "")

set(generator ${Python_EXECUTABLE} -B -m generator . ${MOEMESH_GENERATED_DIR})
execute_process(COMMAND ${generator} --list WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
                OUTPUT_VARIABLE generated ERROR_VARIABLE complaint RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "The op generator needs PyYAML in ${Python_EXECUTABLE}. Install it, or name "
                      "another interpreter with -DPython_EXECUTABLE=...\n${complaint}")
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS generator/__main__.py)

file(GLOB inputs CONFIGURE_DEPENDS *.yaml generator/*.py)
add_custom_command(
  OUTPUT generated.stamp
  BYPRODUCTS ${generated}
  COMMAND ${generator}
  COMMAND ${CMAKE_COMMAND} -E touch ${CMAKE_CURRENT_BINARY_DIR}/generated.stamp
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  DEPENDS ${inputs}
  COMMENT "Generating the ops from their YAML"
  VERBATIM)
add_custom_target(moemesh_generated DEPENDS generated.stamp)

add_dependencies(moemesh_internal moemesh_generated)
target_include_directories(moemesh_internal INTERFACE
  ${MOEMESH_GENERATED_DIR}/include ${MOEMESH_GENERATED_DIR}/src)
target_include_directories(moemesh PUBLIC $<BUILD_INTERFACE:${MOEMESH_GENERATED_DIR}/include>)

# The docs keep a copy of the reference page for readers who have not built; a test compares them.
add_custom_target(update_op_reference
  COMMAND ${CMAKE_COMMAND} -E copy ${MOEMESH_GENERATED_DIR}/docs/op-reference.md
          ${PROJECT_SOURCE_DIR}/docs/op-reference.md)
add_dependencies(update_op_reference moemesh_generated)
