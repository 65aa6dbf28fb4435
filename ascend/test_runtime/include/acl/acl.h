// The test runtime's stand-in for ACL's header: the names and numbers that this project uses.
#pragma once

#include <cstddef>
#include <cstdint>

#define ACL_API extern "C" __attribute__((visibility("default")))

using aclError = int;
using aclrtContext = void*;
using aclrtStream = void*;
using aclrtEvent = void*;
using aclmdlRI = void*;

constexpr aclError ACL_SUCCESS = 0;
constexpr aclError ACL_ERROR_REPEAT_INITIALIZE = 100002;

enum aclDataType : int { ACL_FLOAT = 0 };
enum aclFormat { ACL_FORMAT_ND = 2 };
enum aclrtMemMallocPolicy { ACL_MEM_MALLOC_HUGE_FIRST };
enum aclrtMemcpyKind {
  ACL_MEMCPY_HOST_TO_DEVICE = 1,
  ACL_MEMCPY_DEVICE_TO_HOST,
  ACL_MEMCPY_DEVICE_TO_DEVICE
};
enum aclmdlRICaptureMode { ACL_MODEL_RI_CAPTURE_MODE_GLOBAL };

ACL_API aclError aclInit(const char* config);
ACL_API const char* aclGetRecentErrMsg();
ACL_API const char* aclrtGetSocName();

ACL_API aclError aclrtGetDeviceCount(uint32_t* count);
ACL_API aclError aclrtSetDevice(int32_t card);
ACL_API aclError aclrtResetDevice(int32_t card);
ACL_API aclError aclrtGetDevice(int32_t* card);
ACL_API aclError aclrtCreateContext(aclrtContext* context, int32_t card);
ACL_API aclError aclrtDestroyContext(aclrtContext context);
ACL_API aclError aclrtGetCurrentContext(aclrtContext* context);
ACL_API aclError aclrtSetCurrentContext(aclrtContext context);
ACL_API aclError aclrtSynchronizeDevice();

ACL_API aclError aclrtMalloc(void** address, size_t bytes, aclrtMemMallocPolicy policy);
ACL_API aclError aclrtFree(void* address);
ACL_API aclError aclrtMemcpy(void* target, size_t room, const void* source, size_t bytes,
                             aclrtMemcpyKind kind);
ACL_API aclError aclrtMemcpyAsync(void* target, size_t room, const void* source, size_t bytes,
                                  aclrtMemcpyKind kind, aclrtStream stream);

ACL_API aclError aclrtCreateStream(aclrtStream* stream);
ACL_API aclError aclrtDestroyStream(aclrtStream stream);
ACL_API aclError aclrtSynchronizeStream(aclrtStream stream);

ACL_API aclError aclrtCreateEvent(aclrtEvent* event);
ACL_API aclError aclrtDestroyEvent(aclrtEvent event);
ACL_API aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream);
ACL_API aclError aclrtEventElapsedTime(float* milliseconds, aclrtEvent start, aclrtEvent end);

ACL_API aclError aclmdlRICaptureBegin(aclrtStream stream, aclmdlRICaptureMode mode);
ACL_API aclError aclmdlRICaptureEnd(aclrtStream stream, aclmdlRI* graph);
ACL_API aclError aclmdlRIExecuteAsync(aclmdlRI graph, aclrtStream stream);
ACL_API aclError aclmdlRIDestroy(aclmdlRI graph);
