# Builds the operator package and the program that checks it on a card. The emulator needs no
# CMake: see build_cpu_sim.sh.
cmake_minimum_required(VERSION 3.16)
project(moemesh_ascend LANGUAGES CXX)

set(ASCEND_SOC Ascend910B1 CACHE STRING "Ascend910B1 to Ascend910B4; the package serves all four")
include(cmake/find_cann.cmake)
if(NOT TARGET moe_cann)
  message(FATAL_ERROR "${CANN_MISSING}\n"
    "Install CANN 8.1 or later and set ASCEND_CANN_PACKAGE_PATH to its folder. "
    "Without a toolkit, build_cpu_sim.sh runs the same kernels on the CPU.")
endif()

file(GLOB operator_sources CONFIGURE_DEPENDS op_host/* op_kernel/*)
add_custom_command(OUTPUT package.stamp
  COMMAND ${CMAKE_COMMAND} -E env ASCEND_CANN_PACKAGE_PATH=${CANN_ROOT}
          bash ${PROJECT_SOURCE_DIR}/make_package.sh ${ASCEND_SOC} ${PROJECT_BINARY_DIR}
  COMMAND ${CMAKE_COMMAND} -E touch package.stamp
  DEPENDS ${operator_sources} make_package.sh
  COMMENT "Building custom_opp_*.run"
  USES_TERMINAL VERBATIM)
add_custom_target(operator_package ALL DEPENDS package.stamp)

file(GLOB host_sources CONFIGURE_DEPENDS aclnn/*.cpp host/*.cpp)
add_executable(moe_aclnn_check ${host_sources})
target_compile_features(moe_aclnn_check PRIVATE cxx_std_17)
target_include_directories(moe_aclnn_check PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(moe_aclnn_check PRIVATE moe_cann)
