# Cross-compiles with Debian's g++-aarch64-linux-gnu, and runs the tests under qemu-user.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu)

# Only headers of these are used, so the host's copies serve. GoogleTest is built from the sources
# that Debian ships.
file(GLOB host_fmt /usr/lib/*/cmake/fmt)
set(fmt_DIR ${host_fmt} CACHE PATH "")
if(EXISTS /usr/src/googletest)
  set(FETCHCONTENT_SOURCE_DIR_GTEST /usr/src/googletest CACHE PATH "")
endif()
