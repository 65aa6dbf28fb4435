# llama.cpp's build spends its time on the same headers in every file, and on optimising code that
# no token waits for.
option(MOEMESH_FOR_CI "Optimise nothing but ggml, and let its waiting threads yield" OFF)

# CI compiles beside the tests, where a thread that spins keeps its partner off the core.
if(MOEMESH_FOR_CI)
  set_property(SOURCE ${llama_source}/ggml/src/ggml-cpu/ggml-cpu.c TARGET_DIRECTORY ggml APPEND
    PROPERTY COMPILE_OPTIONS -include sched.h -D__builtin_ia32_pause=sched_yield)
endif()

function(optimise target level)
  target_compile_options(${target} PRIVATE $<IF:$<BOOL:${MOEMESH_FOR_CI}>,-O0,${level}>)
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
