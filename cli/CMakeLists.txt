file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(moemesh_cli ${sources})
set_target_properties(moemesh_cli PROPERTIES OUTPUT_NAME moemesh)
target_link_libraries(moemesh_cli PRIVATE
  moemesh::moemesh moemesh_common CLI11::CLI11 nlohmann_json::nlohmann_json)
moemesh_optimise(reference.cpp synthetic.cpp)
