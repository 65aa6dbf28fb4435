# Each licence is installed under its path in llama.cpp's tree. The other vendored files are in the
# public domain or under MIT-0.
file(GLOB_RECURSE licences RELATIVE ${llama_source}
     ${llama_source}/licenses/LICEN* ${llama_source}/vendor/LICEN* ${llama_source}/ui/LICEN*)
foreach(licence LICENSE ${licences})
  cmake_path(GET licence PARENT_PATH folder)
  install(FILES ${llama_source}/${licence} DESTINATION licenses/${folder} COMPONENT bundle)
endforeach()

# Those of the packages in the chat page exist only once npm has fetched them.
install(CODE "set(modules [[${PROJECT_BINARY_DIR}/ui/apps/chat/ui-src/apps/chat/node_modules]])"
        COMPONENT bundle)
install(CODE [[
  file(GLOB_RECURSE licences RELATIVE ${modules} ${modules}/[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*)
  foreach(licence ${licences})
    get_filename_component(folder ${licence} DIRECTORY)
    file(INSTALL ${modules}/${licence} DESTINATION ${CMAKE_INSTALL_PREFIX}/licenses/npm/${folder})
  endforeach()
]] COMPONENT bundle)
