/* The C interface, for engines in other languages. Later releases only add to it.
 * examples/run_layer.c shows its use. */
#ifndef MOEMESH_C_API_H
#define MOEMESH_C_API_H

#include <stdint.h>

#include "moemesh/export.h"

#ifdef __cplusplus
extern "C" {
#endif

/* After any status but MOEMESH_OK, moemesh_last_error() says why and no output was written. */
typedef int32_t moemesh_status;
enum {
  MOEMESH_OK = 0,
  MOEMESH_INVALID_ARGUMENT = 1, /* a wrong call, or a damaged or unsupported file */
  MOEMESH_FILE_ERROR = 2,       /* a file that is missing or unreadable */
  MOEMESH_OUT_OF_MEMORY = 3,
  MOEMESH_OTHER_ERROR = 4
};

/* The type of x and y. */
typedef int32_t moemesh_dtype;
enum { MOEMESH_FLOAT32 = 0, MOEMESH_FLOAT16 = 1, MOEMESH_BFLOAT16 = 2 };

/* Flags for moemesh_layer_load. */
enum { MOEMESH_LOAD_IN_PLACE = 1 /* read the mapped file instead of packing a copy */ };

/* A model's whole MoE block. Any number of threads may run one at once. */
typedef struct moemesh_layer moemesh_layer;

/* `path` is a Hugging Face folder, a .safetensors file or a .gguf file. `number` is the model's own
 * layer number. On failure, *layer is null. */
MOEMESH_API moemesh_status moemesh_layer_load(const char* path, int32_t number, uint32_t flags,
                                              moemesh_layer** layer);

/* Takes null too. */
MOEMESH_API void moemesh_layer_free(moemesh_layer* layer);

/* H, E and K; 0 for a null layer. */
MOEMESH_API int64_t moemesh_layer_hidden_size(const moemesh_layer* layer);
MOEMESH_API int64_t moemesh_layer_num_experts(const moemesh_layer* layer);
MOEMESH_API int64_t moemesh_layer_top_k(const moemesh_layer* layer);

/* The whole block. x and y are row-major [tokens, H], and may be the same memory. */
MOEMESH_API moemesh_status moemesh_layer_run(const moemesh_layer* layer, moemesh_dtype dtype,
                                             int64_t tokens, const void* x, void* y);

/* The routed experts alone, for a host that routes. ids and weights are [tokens, slots]; id -1
 * skips its slot. */
MOEMESH_API moemesh_status moemesh_layer_run_experts(const moemesh_layer* layer,
                                                     moemesh_dtype dtype, int64_t tokens,
                                                     const void* x, int64_t slots,
                                                     const int32_t* ids, const float* weights,
                                                     void* y);

/* 0 restores the default: the cores that this process may use. */
MOEMESH_API moemesh_status moemesh_set_num_threads(int32_t count);

/* The message of this thread's latest failure, or "". It is valid until the thread's next one. */
MOEMESH_API const char* moemesh_last_error(void);

MOEMESH_API const char* moemesh_version(void);

#ifdef __cplusplus
}
#endif

#endif
