file(GLOB sources CONFIGURE_DEPENDS *.cpp)
moemesh_add_room(models ${sources})
target_link_libraries(moemesh_models PRIVATE nlohmann_json::nlohmann_json)
