/* The C interface, for engines. docs/c-api.md is its manual.
 *
 * Any number of threads may use a handle at once. Each _free function takes null too. Where a
 * function makes a handle, that is null after a failure. */
#ifndef MOEMESH_C_API_H
#define MOEMESH_C_API_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>

#include "moemesh/export.h"
#include "moemesh/roles.h"

#ifdef __cplusplus
extern "C" {
#endif
/* NOLINTBEGIN(modernize-use-nullptr): this is C. */

/* After any status but MOEMESH_OK, moemesh_last_error() says why. A wrong call writes no output;
 * one that is interrupted or runs out of memory may have written a part. */
typedef int32_t moemesh_status;
enum {
  MOEMESH_OK = 0,
  MOEMESH_INVALID_ARGUMENT = 1, /* a wrong call, or a damaged or unsupported file */
  MOEMESH_FILE_ERROR = 2,       /* a file that is missing or unreadable */
  MOEMESH_OUT_OF_MEMORY = 3,
  MOEMESH_OTHER_ERROR = 4,
  MOEMESH_INTERRUPTED = 5 /* by the context's should_stop */
};

/* The message of this thread's latest failure, or "". It is valid until the thread's next one. */
MOEMESH_API const char* moemesh_last_error(void);

MOEMESH_API const char* moemesh_version(void);

/* ---- Arrays ---- */

/* An element type or a weight format. The two functions give the numbers of the formats. */
typedef int32_t moemesh_dtype;
enum {
  MOEMESH_FLOAT32 = 0,
  MOEMESH_FLOAT16 = 1,
  MOEMESH_BFLOAT16 = 2,
  MOEMESH_INT32 = 4,
  MOEMESH_INT64 = 5,
  MOEMESH_INT8 = 6, /* as weights, it needs scales */
  MOEMESH_UINT8 = 7
};

/* A name is such as "q4_k", and a type is a ggml_type. Both fail for a format that is not here. */
MOEMESH_API moemesh_status moemesh_dtype_from_name(const char* name, moemesh_dtype* dtype);
MOEMESH_API moemesh_status moemesh_dtype_from_gguf(int32_t type, moemesh_dtype* dtype);

enum { MOEMESH_MOST_DIMS = 4 };

/* The caller's memory, outermost dim first. Strides count bytes, and along a quantised row they
 * lead from block to block. If all of them are 0, the array is row-major. */
typedef struct moemesh_array {
  void* data;
  moemesh_dtype dtype;
  int32_t ndim;
  int64_t shape[MOEMESH_MOST_DIMS];
  int64_t strides[MOEMESH_MOST_DIMS];
} moemesh_array;

/* ---- Options ----
 *
 * Get a struct of options from its _default() function, or pass null for the defaults. `size` lets
 * the library refuse a struct that was compiled with another release's fields. */

/* ---- Contexts ---- */

/* The settings, threads and workspace of calls. Null stands for the process's own. */
typedef struct moemesh_context moemesh_context;

typedef void (*moemesh_work)(void* job);

/* Lends the host's threads to one job. It calls work(job) up to `workers` times, on any threads,
 * side by side or in turn, and returns when all those calls have. */
typedef void (*moemesh_executor)(void* user, int32_t workers, moemesh_work work, void* job);

/* -1 leaves a setting to the process. */
typedef struct moemesh_context_options {
  size_t size;
  int64_t threads;           /* the caller's included; 0 for the cores that the process may use */
  int64_t exact_activations; /* 1: activations are not rounded to int8 or bfloat16 */
  int64_t batch_invariant;   /* 1: no bit of a token's result depends on the rest of its batch */
  moemesh_executor executor; /* without one, a context that has `threads` starts its own */
  int32_t (*should_stop)(void* user); /* asked between tasks, on the calling thread */
  void* user;
} moemesh_context_options;

static inline moemesh_context_options moemesh_context_options_default(void) {
  const moemesh_context_options options = {sizeof options, -1, -1, -1, NULL, NULL, NULL};
  return options;
}

MOEMESH_API moemesh_status moemesh_context_create(const moemesh_context_options* options,
                                                  moemesh_context** context);
/* For the calls that start from now on. */
MOEMESH_API moemesh_status moemesh_context_set_threads(moemesh_context* context, int32_t count);
MOEMESH_API void moemesh_context_free(moemesh_context* context);

/* The process's own threads. 0 restores the default: the cores that it may use. */
MOEMESH_API moemesh_status moemesh_set_num_threads(int32_t count);
MOEMESH_API moemesh_status moemesh_get_num_threads(int32_t* count);

/* ---- Weights ---- */

/* [out, in] or [E, out, in], in any format, as the caller holds them or packed. A handle that is
 * made from another needs the caller's memory, but not that handle. */
typedef struct moemesh_weights moemesh_weights;

/* For the formats that keep their scales apart, such as fp8_e4m3. */
typedef struct moemesh_borrow_options {
  size_t size;
  const moemesh_array* scales; /* floats, or uint8 exponents that mean 2^(e - 127) */
  int64_t rows_per_scale;
  int64_t columns_per_scale;
  const moemesh_array* zero_points;  /* of int4: integers from 0 to 15, one for each scale */
  const moemesh_array* global_scale; /* of nvfp4_hf: floats that multiply its E4M3 scales */
  const moemesh_array* groups;       /* of int4_reordered: which scale each column has */
} moemesh_borrow_options;

static inline moemesh_borrow_options moemesh_borrow_options_default(void) {
  const moemesh_borrow_options options = {sizeof options, NULL, 1, 32, NULL, NULL, NULL};
  return options;
}

/* Views the caller's memory. Without data->data it makes an outline, for _packed_bytes and
 * _reserve. */
MOEMESH_API moemesh_status moemesh_weights_borrow(const moemesh_array* data,
                                                  const moemesh_borrow_options* options,
                                                  moemesh_weights** weights);

/* Views experts that lie apart as one [E, out, in]. */
MOEMESH_API moemesh_status moemesh_weights_stack(const moemesh_weights* const* parts, int64_t count,
                                                 moemesh_weights** stack);

/* Views a range of one dim, such as the gate of a fused gate and up. A cut falls between blocks,
 * and in packed weights at a multiple of 32. */
MOEMESH_API moemesh_status moemesh_weights_slice(const moemesh_weights* weights, int32_t dim,
                                                 int64_t begin, int64_t end,
                                                 moemesh_weights** slice);

enum {
  MOEMESH_LAYOUT_COMPACT = 0, /* the format's own size */
  MOEMESH_LAYOUT_FAST = 1     /* the same values, in more memory where that is faster */
};

typedef struct moemesh_pack_options {
  size_t size;
  void* memory; /* for the result, best aligned to 64 bytes; null lets the library allocate */
  int64_t memory_bytes;
  int64_t layout;
} moemesh_pack_options;

static inline moemesh_pack_options moemesh_pack_options_default(void) {
  const moemesh_pack_options options = {sizeof options, NULL, 0, MOEMESH_LAYOUT_COMPACT};
  return options;
}

MOEMESH_API moemesh_status moemesh_weights_packed_bytes(const moemesh_weights* weights,
                                                        const moemesh_pack_options* options,
                                                        int64_t* bytes);

/* The bytes that this process could still get, within its cgroup's limit and `ulimit`. */
MOEMESH_API moemesh_status moemesh_available_memory(int64_t* bytes);

/* The fast layout, if these weights have one and a model of `model_bytes` such weights would fit in
 * it with a third of the memory to spare. `held_bytes` of the model have been packed already. */
MOEMESH_API moemesh_status moemesh_weights_affordable_layout(const moemesh_weights* weights,
                                                             int64_t model_bytes,
                                                             int64_t held_bytes, int64_t* layout);

/* A copy in the layout that the kernels read fastest. That layout is no file format. */
MOEMESH_API moemesh_status moemesh_weights_pack(moemesh_context* context,
                                                const moemesh_weights* weights,
                                                const moemesh_pack_options* options,
                                                moemesh_weights** packed);

/* The same without the values, for _write to fill. Only separate scales are copied. */
MOEMESH_API moemesh_status moemesh_weights_reserve(const moemesh_weights* like,
                                                   const moemesh_pack_options* options,
                                                   moemesh_weights** packed);

/* These two take any range of the original, row-major bytes of packed weights. Writes that share a
 * group of 32 rows must not run at the same time. */
MOEMESH_API moemesh_status moemesh_weights_write(moemesh_context* context, moemesh_weights* packed,
                                                 int64_t offset, const void* bytes, int64_t count);
MOEMESH_API moemesh_status moemesh_weights_read(moemesh_context* context,
                                                const moemesh_weights* packed, int64_t offset,
                                                void* bytes, int64_t count);

MOEMESH_API void moemesh_weights_free(moemesh_weights* weights);

/* ---- Programs ----
 *
 * Record ops once with the moemesh_record_ functions, and then run them all in one call. */

/* Its placeholders are arrays without data. They belong to it, and it knows them by their
 * addresses. Any other array or weights that an op takes is a constant, which each run reads. */
typedef struct moemesh_recorder moemesh_recorder;
typedef struct moemesh_program moemesh_program;

/* The ops keep the exact_activations and batch_invariant of this context. */
MOEMESH_API moemesh_status moemesh_recorder_create(const moemesh_context* context,
                                                   moemesh_recorder** recorder);

/* A placeholder for the program's next argument, with the dtype, shape and strides of `like`. */
MOEMESH_API moemesh_status moemesh_recorder_argument(moemesh_recorder* recorder,
                                                     const moemesh_array* like,
                                                     const moemesh_array** argument);

/* The same for weights, so that one program serves all layers of one shape. */
MOEMESH_API moemesh_status moemesh_recorder_weights_argument(moemesh_recorder* recorder,
                                                             const moemesh_weights* like,
                                                             moemesh_weights** argument);

/* A row-major placeholder for memory of the program's own, which ops fill before any reads it. */
MOEMESH_API moemesh_status moemesh_recorder_temporary(moemesh_recorder* recorder,
                                                      const moemesh_array* like,
                                                      const moemesh_array** temporary);

/* A part of a placeholder that starts `offset` bytes into it, with the shape and strides of `like`.
 * It costs nothing in a run. */
MOEMESH_API moemesh_status moemesh_recorder_view(moemesh_recorder* recorder,
                                                 const moemesh_array* whole, int64_t offset,
                                                 const moemesh_array* like,
                                                 const moemesh_array** view);

/* A placeholder as weights, for the ops of this recorder. */
MOEMESH_API moemesh_status moemesh_recorder_weights(moemesh_recorder* recorder,
                                                    const moemesh_array* placeholder,
                                                    moemesh_weights** weights);

/* Ends the recording. The program needs the constants' memory, but no other handle. */
MOEMESH_API moemesh_status moemesh_recorder_finish(moemesh_recorder* recorder,
                                                   moemesh_program** program);
MOEMESH_API void moemesh_recorder_free(moemesh_recorder* recorder);

/* One of the two is null. */
typedef struct moemesh_argument {
  const moemesh_array* array;
  const moemesh_weights* weights;
} moemesh_argument;

/* The results are what the ops write to the arguments. */
MOEMESH_API moemesh_status moemesh_program_run(moemesh_context* context,
                                               const moemesh_program* program,
                                               const moemesh_argument* arguments, int64_t count);
/* Plans that run and takes its memory now, while a failure can still be handled. */
MOEMESH_API moemesh_status moemesh_program_prepare(moemesh_context* context,
                                                   const moemesh_program* program,
                                                   const moemesh_argument* arguments,
                                                   int64_t count);
MOEMESH_API void moemesh_program_free(moemesh_program* program);

/* ---- Slices ----
 *
 * A slice is one NUMA node of one rank. Under an MPI launcher, rank 0 alone may run a program, and
 * lead the others. The slices hold pieces of its memory, and each does its part of the ops and
 * programs that take those. */

/* Rank 0 joins the others, as moemesh_experts_spread also does. Unless they are null, `ranks` gets
 * their number, and `threads` this rank's share of its host's cores. */
MOEMESH_API moemesh_status moemesh_lead(int32_t* ranks, int32_t* threads);
/* What each other rank calls. It returns when rank 0 exits. */
MOEMESH_API moemesh_status moemesh_follow(moemesh_context* context);
/* For a spare thread of the leader. It returns when the process exits, and fails as soon as a rank
 * is lost. on_stall hears of each pause that outlasts MOEMESH_TIMEOUT, on any thread. */
MOEMESH_API moemesh_status moemesh_ranks_watch(void (*on_stall)(const char* message));

/* These two take the ends of a connected Unix socket. The leader lends its ranks until that closes,
 * and another process leads through it, in place of moemesh_lead. */
MOEMESH_API moemesh_status moemesh_ranks_lend(int32_t connection);
MOEMESH_API moemesh_status moemesh_lead_through(int32_t connection);

typedef struct moemesh_slices {
  int64_t count;
  int64_t ranks;
  int64_t least_memory; /* that any rank could still take */
} moemesh_slices;

/* Before the process leads, they are its own NUMA nodes. */
MOEMESH_API moemesh_status moemesh_slices_describe(moemesh_slices* slices);

typedef struct moemesh_memory_options {
  size_t size;
  int64_t role;     /* a moemesh_role */
  const char* plan; /* "ep" gives each slice whole experts, and "tp" or "auto" a part of each */
  int64_t layout;   /* of the pieces of weights; -1 for plain rows */
  int64_t locked;   /* 1: this process's pieces are never swapped out */
  /* While the values are away, the caller's memory is not read, so its pages can be released. */
  void (*on_move)(void* user, int32_t is_away);
  void* user;
} moemesh_memory_options;

static inline moemesh_memory_options moemesh_memory_options_default(void) {
  const moemesh_memory_options options = {
      sizeof options, MOEMESH_ROLE_AS_NEEDED, "auto", MOEMESH_LAYOUT_COMPACT, 0, NULL, NULL};
  return options;
}

/* Hands row-major memory to the slices, until `spread` is freed. The first program whose argument
 * lies in it moves the values to where they are needed. Reach them only through `spread`, with
 * moemesh_weights_read and _write. */
MOEMESH_API moemesh_status moemesh_memory_spread(const moemesh_array* memory,
                                                 const moemesh_memory_options* options,
                                                 moemesh_weights** spread);

typedef struct moemesh_sharing {
  int64_t reductions;
  int64_t gathers;      /* the other times that a slice waits for another's results */
  int64_t unshared_ops; /* that run on rank 0 alone, since their memory stays there */
  double weight_bytes;  /* that one token meets, if all experts are equally likely */
  double busiest_bytes; /* the most of those that one slice reads */
} moemesh_sharing;

/* moemesh_program_prepare, which also tells how the slices share that run. All is 0 if they hold
 * none of its arguments. */
MOEMESH_API moemesh_status moemesh_program_share(moemesh_context* context,
                                                 const moemesh_program* program,
                                                 const moemesh_argument* arguments, int64_t count,
                                                 moemesh_sharing* sharing);

/* The stacks of one layer. `gate` may be null, and a stack that stands alone is `up`. */
typedef struct moemesh_experts {
  moemesh_weights* gate;
  moemesh_weights* up;
  moemesh_weights* down;
} moemesh_experts;

typedef struct moemesh_spread_options {
  size_t size;
  const char* plan;    /* "auto", "ep" or "tp" */
  int64_t top_k;       /* the experts of each token */
  int64_t other_bytes; /* of the model's other weights */
  int64_t layout;      /* -1: the fast one, if it leaves a third of each rank's memory */
  char* summary;       /* gets a line for the user on what was chosen */
  size_t summary_bytes;
} moemesh_spread_options;

static inline moemesh_spread_options moemesh_spread_options_default(void) {
  const moemesh_spread_options options = {sizeof options,         "auto", 1, 0,
                                          MOEMESH_LAYOUT_COMPACT, NULL,   0};
  return options;
}

/* moemesh_weights_reserve over all ranks, for all `count` layers of a model. Fill the results with
 * moemesh_weights_write, and free each. It fails, naming the rank, if a share does not fit. */
MOEMESH_API moemesh_status moemesh_experts_spread(const moemesh_experts* outlines, int64_t count,
                                                  const moemesh_spread_options* options,
                                                  moemesh_experts* spread);

/* Promises that these bytes, such as a bias, do not change while `spread` lives. Each rank gets a
 * copy once, and calls then send nothing for an array that lies in them. */
MOEMESH_API moemesh_status moemesh_weights_keep(moemesh_weights* spread, const void* bytes,
                                                int64_t count);

/* ---- Traces ---- */

/* Records the first 200000 calls that any threads make, until it is freed. */
typedef struct moemesh_trace moemesh_trace;

MOEMESH_API moemesh_status moemesh_trace_start(moemesh_trace** trace);
/* As JSON that Perfetto opens. */
MOEMESH_API moemesh_status moemesh_trace_save(const moemesh_trace* trace, const char* path);
MOEMESH_API void moemesh_trace_free(moemesh_trace* trace);

/* ---- Layers from files ---- */

/* Flags for moemesh_layer_load. */
enum {
  MOEMESH_LOAD_IN_PLACE = 1, /* read the mapped file instead of packing a copy */
  MOEMESH_LOAD_FAST = 2      /* or pack in the fast layout */
};

/* A model's whole MoE block. */
typedef struct moemesh_layer moemesh_layer;

/* `path` is a Hugging Face folder, a .safetensors file or a .gguf file. `number` is the model's own
 * layer number. */
MOEMESH_API moemesh_status moemesh_layer_load(const char* path, int32_t number, uint32_t flags,
                                              moemesh_layer** layer);

MOEMESH_API void moemesh_layer_free(moemesh_layer* layer);

/* H, E and K; 0 for a null layer. */
MOEMESH_API int64_t moemesh_layer_hidden_size(const moemesh_layer* layer);
MOEMESH_API int64_t moemesh_layer_num_experts(const moemesh_layer* layer);
MOEMESH_API int64_t moemesh_layer_top_k(const moemesh_layer* layer);

/* The whole block. x and y are row-major floats [tokens, H], and may be the same memory. */
MOEMESH_API moemesh_status moemesh_layer_run(const moemesh_layer* layer, moemesh_dtype dtype,
                                             int64_t tokens, const void* x, void* y);

/* The routed experts alone, for a host that routes. ids and weights are [tokens, slots]; id -1
 * skips its slot. */
MOEMESH_API moemesh_status moemesh_layer_run_experts(const moemesh_layer* layer,
                                                     moemesh_dtype dtype, int64_t tokens,
                                                     const void* x, int64_t slots,
                                                     const int32_t* ids, const float* weights,
                                                     void* y);

/* NOLINTEND(modernize-use-nullptr) */
#ifdef __cplusplus
}
#endif

/* The ops, which are generated from their YAML. */
#include "moemesh/c_ops.h"

#endif
