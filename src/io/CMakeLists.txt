file(GLOB sources CONFIGURE_DEPENDS *.cpp)
moemesh_add_room(io ${sources})
# config.h names the JSON type, so whatever includes it needs the headers too.
target_link_libraries(moemesh_io PUBLIC nlohmann_json::nlohmann_json)
