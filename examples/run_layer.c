/* Runs one MoE layer of a checkpoint through the C interface.
 *
 *   cc run_layer.c -lmoemesh -o run_layer
 *   ./run_layer MODEL LAYER
 */
#include <moemesh/c_api.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 4 };

static int run(const moemesh_layer* layer) {
  const size_t hidden = (size_t)moemesh_layer_hidden_size(layer);
  float* states = malloc(TOKENS * hidden * sizeof *states);
  if (states == NULL) {
    perror("malloc");
    return 1;
  }
  for (size_t i = 0; i < TOKENS * hidden; ++i) states[i] = (float)(i % 7) / 3 - 1;

  const moemesh_status status = moemesh_layer_run(layer, MOEMESH_FLOAT32, TOKENS, states, states);
  if (status == MOEMESH_OK) {
    for (size_t t = 0; t < TOKENS; ++t) printf("y[%zu][0] = %g\n", t, states[t * hidden]);
  } else {
    fprintf(stderr, "%s\n", moemesh_last_error());
  }
  free(states);
  return status != MOEMESH_OK;
}

int main(int argc, char** argv) {
  char* end = NULL;
  const long number = argc == 3 ? strtol(argv[2], &end, 10) : -1;
  if (number < 0 || number > INT32_MAX || end == argv[2] || *end != '\0') {
    fprintf(stderr, "usage: %s MODEL LAYER\n", argv[0]);
    return 2;
  }
  moemesh_layer* layer = NULL;
  if (moemesh_layer_load(argv[1], (int32_t)number, 0, &layer) != MOEMESH_OK) {
    fprintf(stderr, "%s\n", moemesh_last_error());
    return 1;
  }
  const int failed = run(layer);
  moemesh_layer_free(layer);
  return failed;
}
