# Defines CANN_ROOT and the target moe_cann (the ACL runtime and aclnn), or says in CANN_MISSING
# what is lacking. The folder is chosen as in find_toolkit.sh.
set(ASCEND_CANN_PACKAGE_PATH "" CACHE PATH "The CANN toolkit's folder")
foreach(folder "${ASCEND_CANN_PACKAGE_PATH}" "$ENV{ASCEND_CANN_PACKAGE_PATH}"
    "$ENV{ASCEND_HOME_PATH}" /usr/local/Ascend/ascend-toolkit/latest)
  if(folder)
    set(CANN_ROOT ${folder})
    break()
  endif()
endforeach()

foreach(part include/acl/acl.h include/aclnn/acl_meta.h lib64/libascendcl.so lib64/libnnopbase.so)
  if(NOT EXISTS ${CANN_ROOT}/${part})
    set(CANN_MISSING "No CANN toolkit at ${CANN_ROOT}: ${part} is missing.")
    return()
  endif()
endforeach()

find_package(Threads REQUIRED)
add_library(moe_cann INTERFACE IMPORTED GLOBAL)
target_include_directories(moe_cann INTERFACE ${CANN_ROOT}/include)
# The runtime's own dependencies come with the driver, which a build machine may lack.
target_link_libraries(moe_cann INTERFACE ${CANN_ROOT}/lib64/libascendcl.so
  ${CANN_ROOT}/lib64/libnnopbase.so ${CMAKE_DL_LIBS} Threads::Threads -Wl,--allow-shlib-undefined)
