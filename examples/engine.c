/* What an engine does with the C interface: it keeps the weights, the results and the threads, and
 * lends them to moemesh. The router sends every token to expert 1, whose result is known. */
#include <moemesh/c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { T = 3, H = 64, E = 2, K = 1 };

/* An engine would hand `work` to its own pool. Running it once is enough to be right. */
static void lend_threads(void* engine, int32_t workers, moemesh_work work, void* job) {
  (void)engine;
  (void)workers;
  work(job);
}

static float file[E][H][H], read_back[E][H][H], router[E][H], x[T][H], weights[T][K], y[T][H];
static int32_t ids[T][K];

int main(void) {
  for (int i = 0; i < H; ++i) file[1][i][i] = router[1][i] = 1;
  for (int i = 0; i < T * H; ++i) x[i / H][i % H] = 3;

  const moemesh_array outline = {NULL, MOEMESH_FLOAT32, 3, {E, H, H}, {0}};
  const moemesh_array router_array = {router, MOEMESH_FLOAT32, 2, {E, H}, {0}};
  const moemesh_array x_array = {x, MOEMESH_FLOAT32, 2, {T, H}, {0}};
  const moemesh_array ids_array = {ids, MOEMESH_INT32, 2, {T, K}, {0}};
  const moemesh_array weights_array = {weights, MOEMESH_FLOAT32, 2, {T, K}, {0}};
  const moemesh_array y_array = {y, MOEMESH_FLOAT32, 2, {T, H}, {0}};

  moemesh_context_options settings = moemesh_context_options_default();
  settings.threads = 4;
  settings.executor = lend_threads;
  moemesh_pack_options place = moemesh_pack_options_default();
  moemesh_moe_experts_options options = moemesh_moe_experts_options_default();
  options.activation = MOEMESH_ACTIVATION_RELU2;

  moemesh_context* context = NULL;
  moemesh_weights *routing = NULL, *shape = NULL, *experts = NULL;
  int failed = moemesh_context_create(&settings, &context) ||
               moemesh_weights_borrow(&router_array, NULL, &routing) ||
               moemesh_weights_borrow(&outline, NULL, &shape) ||
               moemesh_weights_packed_bytes(shape, &place, &place.memory_bytes);

  /* The file's bytes stream into packed memory that the engine owns, and can be read back. */
  place.memory = failed ? NULL : malloc((size_t)place.memory_bytes);
  failed =
      failed || moemesh_weights_reserve(shape, &place, &experts) ||
      moemesh_weights_write(context, experts, 0, file, sizeof file) ||
      moemesh_weights_read(context, experts, 0, read_back, sizeof read_back) ||
      moemesh_moe_routing_topk(context, &x_array, routing, K, NULL, &ids_array, &weights_array) ||
      moemesh_moe_experts(context, &x_array, &ids_array, &weights_array, NULL, experts, experts,
                          &options, &y_array);
  if (failed) fprintf(stderr, "%s\n", moemesh_last_error());

  moemesh_weights_free(experts);
  moemesh_weights_free(shape);
  moemesh_weights_free(routing);
  moemesh_context_free(context);
  free(place.memory);
  printf("expert %d turns 3 into %g\n", (int)ids[0][0], y[T - 1][H - 1]);
  return failed || y[T - 1][H - 1] != 9 || memcmp((char*)file, (char*)read_back, sizeof file) != 0;
}
