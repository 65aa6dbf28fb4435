# The installed tree can be moved. A wheel holds the same tree inside its package folder.
include(CMakePackageConfigHelpers)

# A wheel has no symbolic links, so each extra name would be a copy of the library.
if(NOT SKBUILD)
  set_target_properties(moemesh PROPERTIES VERSION ${PROJECT_VERSION}
                                           SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
endif()

install(TARGETS moemesh EXPORT moemesh-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/ ${MOEMESH_GENERATED_DIR}/include/ TYPE INCLUDE FILES_MATCHING PATTERN *.h)
install(FILES LICENSE NOTICE DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/moemesh)

# The library looks for the plug-ins in its own folder.
if(MOEMESH_WITH_MPI)
  install(TARGETS moemesh_openmpi moemesh_mpich LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()

if(TARGET moemesh_cli)
  file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(moemesh_cli PROPERTIES
    INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/${bin_to_lib})
  install(TARGETS moemesh_cli)
endif()

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/moemesh)
install(EXPORT moemesh-targets NAMESPACE moemesh:: DESTINATION ${package_dir})
write_basic_package_version_file(moemesh-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/moemesh-config.cmake ${PROJECT_BINARY_DIR}/moemesh-config-version.cmake
        DESTINATION ${package_dir})
