# A project that uses moemesh as any other would: installed, or from -DMOEMESH_SOURCE_DIR.
cmake_minimum_required(VERSION 3.21)
project(consumer LANGUAGES CXX)

if(MOEMESH_SOURCE_DIR)
  add_subdirectory(${MOEMESH_SOURCE_DIR} moemesh)
else()
  find_package(moemesh 0.1 REQUIRED)
endif()

add_executable(consumer consumer.cpp)
target_link_libraries(consumer PRIVATE moemesh::moemesh)
