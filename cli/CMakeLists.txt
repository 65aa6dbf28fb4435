file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(moemesh_cli ${sources})
set_target_properties(moemesh_cli PROPERTIES OUTPUT_NAME moemesh)
target_link_libraries(moemesh_cli PRIVATE
  moemesh::moemesh moemesh_common CLI11::CLI11 nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
add_dependencies(moemesh_cli moemesh_llama)

# Optimising the argument parser and the reports would take longer than building the kernels.
target_compile_options(moemesh_cli PRIVATE $<$<CONFIG:Release>:-O1>)
set_source_files_properties(random_codes.cpp reference.cpp synthetic.cpp PROPERTIES COMPILE_OPTIONS -O2)
