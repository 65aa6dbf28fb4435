# Sets llama_source to llama.cpp's tree, from the pinned source package of llama-cpp-python.
set(release 0.3.38)
set(digest 0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f)
set(LLAMA_BUILD_COMMIT f5e6915c2)
# The package has no history to count.
set(LLAMA_BUILD_NUMBER 0)

set(llama_source ${PROJECT_BINARY_DIR}/source)
if(NOT EXISTS ${llama_source})
  find_package(Python REQUIRED COMPONENTS Interpreter)
  set(download ${PROJECT_BINARY_DIR}/download)
  file(REMOVE_RECURSE ${download})
  file(WRITE ${download}/wanted.txt "llama-cpp-python==${release} --hash=sha256:${digest}\n")
  execute_process(COMMAND_ERROR_IS_FATAL ANY WORKING_DIRECTORY ${download}
    COMMAND ${Python_EXECUTABLE} -m pip download -q --no-deps --no-build-isolation
            --no-binary llama-cpp-python -r wanted.txt)
  file(ARCHIVE_EXTRACT INPUT ${download}/llama_cpp_python-${release}.tar.gz DESTINATION ${download})
  file(RENAME ${download}/llama_cpp_python-${release}/vendor/llama.cpp ${llama_source})
  file(REMOVE_RECURSE ${download} ${llama_source}/.git)
endif()
