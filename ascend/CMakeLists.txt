# Builds the operator package and the programs that check it on a card. The emulator needs no
# CMake: see build_cpu_sim.sh.
cmake_minimum_required(VERSION 3.16)
project(moemesh_ascend LANGUAGES CXX)

set(ASCEND_SOC Ascend910B1 CACHE STRING "Any Ascend910B, or Ascend910_93 for A3; a package serves its whole family")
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
  DEPENDS ${operator_sources} make_package.sh soc_names.sh
  COMMENT "Building custom_opp_*.run"
  USES_TERMINAL VERBATIM)
add_custom_target(operator_package ALL DEPENDS package.stamp)

file(GLOB host_sources CONFIGURE_DEPENDS host/*.cpp)
add_library(moe_host STATIC aclnn/acl_device.cpp ${host_sources})
target_compile_features(moe_host PUBLIC cxx_std_17)
target_include_directories(moe_host PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(moe_host PUBLIC moe_cann)

add_executable(moe_aclnn_check aclnn/main.cpp)
target_link_libraries(moe_aclnn_check PRIVATE moe_host)

# Only report.sh builds this. The vendor's operators are a package apart from the toolkit, whose one
# library later releases split into several.
add_executable(moe_vendor_matmul EXCLUDE_FROM_ALL aclnn/vendor_matmul.cpp)
file(GLOB vendor_operators ${CANN_ROOT}/lib64/libopapi_transformer.so
  ${CANN_ROOT}/lib64/libopapi_math.so ${CANN_ROOT}/lib64/libopapi.so)
target_link_libraries(moe_vendor_matmul PRIVATE moe_host -Wl,--no-as-needed ${vendor_operators})
