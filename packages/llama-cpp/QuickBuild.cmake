# llama.cpp's build spends its time on the same headers in every file, and on optimising code that
# no token waits for.
option(MOEMESH_ONLY_FAST_GGML "Optimise nothing but ggml, for CI's sake" OFF)

function(optimise target level)
  target_compile_options(${target} PRIVATE $<IF:$<BOOL:${MOEMESH_ONLY_FAST_GGML}>,-O0,${level}>)
endfunction()

# Joins the files of each folder. Those named after the level clash with the others.
function(compile_joined target level)
  get_target_property(sources ${target} SOURCES)
  get_target_property(root ${target} SOURCE_DIR)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  optimise(${target} ${level})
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

compile_joined(llama -O2 glm5-next llama-kv-cache-dsv4 modern-bert)
compile_joined(mtmd -O1 mtmd-helper mtmd-helper-gen mtmd-helper-video-ffmpeg)
compile_joined(llama-common -O1 chat-tts-norm json)
compile_joined(server-context -O1)
compile_joined(llama-server-impl -O1)
foreach(target cpp-httplib llama-bench-impl ggml-rpc)
  optimise(${target} -O1)
endforeach()
foreach(target llama-fit-params-impl llama-imatrix test-backend-ops test-llama-archs)
  optimise(${target} -O0)
endforeach()
