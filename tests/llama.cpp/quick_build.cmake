# Included in ggml's project: its kernels are the only part of the tests' host that must be fast.
set(CMAKE_C_FLAGS_RELEASE "-O3 -DNDEBUG")
set(CMAKE_CXX_FLAGS_RELEASE "-O3 -DNDEBUG")
# Without moemesh, ggml's AMX code crashes if GCC 12 built it, and aborts on deepseek4.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_compile_options(-mno-amx-tile -mno-amx-int8 -mno-amx-bf16)
endif()

# The rest spends its time on the same headers in every file, so the files of a folder are joined.
# Those named after the target clash with the others.
function(join_files target)
  get_target_property(sources ${target} SOURCES)
  get_target_property(root ${target} SOURCE_DIR)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${root})
    cmake_path(GET source STEM name)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    if(NOT name IN_LIST ARGN)
      set_source_files_properties(${source} TARGET_DIRECTORY ${target}
        PROPERTIES SKIP_UNITY_BUILD_INCLUSION OFF UNITY_GROUP ${group})
    endif()
  endforeach()
endfunction()

function(join_files_of_targets)
  join_files(llama glm5-next llama-kv-cache-dsv4 modern-bert)
  join_files(mtmd mtmd-helper mtmd-helper-gen mtmd-helper-video-ffmpeg)
  join_files(llama-common chat-tts-norm json)
  join_files(server-context)
  join_files(llama-server-impl)
endfunction()
cmake_language(DEFER DIRECTORY ${CMAKE_SOURCE_DIR} CALL join_files_of_targets)
