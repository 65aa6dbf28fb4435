# The peers' contenders are compiled by compare.py, against the prefixes that it is given.
add_executable(moemesh_contender contenders/moemesh.cpp contenders/serve.cpp)
target_link_libraries(moemesh_contender PRIVATE moemesh::moemesh)
