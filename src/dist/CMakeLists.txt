file(GLOB sources CONFIGURE_DEPENDS *.cpp)
moemesh_add_room(dist ${sources})
target_link_libraries(moemesh_dist PUBLIC ${CMAKE_DL_LIBS})

# Only the plug-in links MPI, so the library runs where there is none.
if(MOEMESH_WITH_MPI)
  find_package(MPI QUIET COMPONENTS C)
endif()
if(MOEMESH_WITH_MPI AND MPI_C_FOUND)
  add_library(moemesh_mpi MODULE mpi/plugin.cpp)
  target_link_libraries(moemesh_mpi PRIVATE MPI::MPI_C)
  target_include_directories(moemesh_mpi PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(moemesh_mpi PRIVATE
    $<TARGET_PROPERTY:moemesh_internal,INTERFACE_COMPILE_OPTIONS>)
  # The library looks for the plug-in in its own folder.
  if(NOT CMAKE_LIBRARY_OUTPUT_DIRECTORY)
    set_target_properties(moemesh_mpi PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  endif()
  add_dependencies(moemesh moemesh_mpi)
else()
  message(STATUS "Building without MPI: moemesh will run as one rank")
endif()
