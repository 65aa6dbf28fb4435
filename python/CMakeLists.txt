find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind 3 CONFIG REQUIRED)

set(package ${CMAKE_CURRENT_BINARY_DIR}/moemesh)
set(ops_stub ${MOEMESH_GENERATED_DIR}/python/ops.pyi)
set(torch_schemas ${MOEMESH_GENERATED_DIR}/python/torch_schemas.py)

file(GLOB sources CONFIGURE_DEPENDS src/*.cpp)
nanobind_add_module(moemesh_python NOMINSIZE NB_SUPPRESS_WARNINGS
                    ${sources} ${MOEMESH_GENERATED_DIR}/python/ops.cpp)
target_include_directories(moemesh_python PRIVATE src)
target_link_libraries(moemesh_python PRIVATE moemesh::moemesh moemesh_common)
set_target_properties(moemesh_python PROPERTIES
  OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH $ORIGIN/lib)

# Links to the sources make the build folder importable: PYTHONPATH=<build>/python.
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/moemesh
     moemesh/*.py moemesh/*.pyi moemesh/*.txt moemesh/py.typed)
foreach(module ${modules})
  get_filename_component(folder ${package}/${module} DIRECTORY)
  file(MAKE_DIRECTORY ${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/moemesh/${module} ${package}/${module} SYMBOLIC)
endforeach()
if(TARGET moemesh_cli)
  file(MAKE_DIRECTORY ${package}/bin)
  file(CREATE_LINK ${PROJECT_BINARY_DIR}/cli/moemesh ${package}/bin/moemesh SYMBOLIC)
endif()
file(CREATE_LINK ${ops_stub} ${package}/_native/ops.pyi SYMBOLIC)
file(CREATE_LINK ${torch_schemas} ${package}/torch/_schemas.py SYMBOLIC)

# A wheel's install prefix is the package's folder, so the library, the command and the MPI plug-in
# land in its lib/ and bin/ by their own install rules.
if(SKBUILD)
  install(TARGETS moemesh_python LIBRARY DESTINATION .)
  install(FILES ${ops_stub} DESTINATION _native)
  install(FILES ${torch_schemas} DESTINATION torch RENAME _schemas.py)
endif()
