include(${CMAKE_CURRENT_LIST_DIR}/moemesh-targets.cmake)
