file(GLOB sources CONFIGURE_DEPENDS *.cpp)
moemesh_add_room(dist ${sources})
target_link_libraries(moemesh_dist PUBLIC ${CMAKE_DL_LIBS})

# The plug-ins link no MPI. The library loads the launcher's, and then the plug-in that suits it.
if(MOEMESH_WITH_MPI)
  foreach(abi openmpi mpich)
    add_library(moemesh_${abi} MODULE mpi/plugin.cpp)
    target_include_directories(moemesh_${abi} PRIVATE ${PROJECT_SOURCE_DIR}/src)
    target_compile_definitions(moemesh_${abi} PRIVATE MOEMESH_ABI_${abi})
    target_compile_options(moemesh_${abi} PRIVATE
      $<TARGET_PROPERTY:moemesh_internal,INTERFACE_COMPILE_OPTIONS>)
    # The library looks for them in its own folder.
    if(NOT CMAKE_LIBRARY_OUTPUT_DIRECTORY)
      set_target_properties(moemesh_${abi} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
    endif()
    add_dependencies(moemesh moemesh_${abi})
  endforeach()
endif()
