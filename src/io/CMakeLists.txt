file(GLOB sources CONFIGURE_DEPENDS *.cpp)
moemesh_add_room(io ${sources})
target_link_libraries(moemesh_io PRIVATE nlohmann_json::nlohmann_json)
