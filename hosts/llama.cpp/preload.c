/* Preloaded by `moemesh llama`, to load the back end into programs that never ask ggml for
 * plug-ins.
 *
 * It needs no ggml to start, so it suits an interpreter that opens llama.cpp later, and is harmless
 * in a child that never does. Registering at start-up would also be too early: llama.cpp loads its
 * own back ends only if there are none yet. So it waits until someone counts ggml's devices, as
 * every load of a model does. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

typedef size_t (*count_devices)(void);

static size_t count_and_load(void);

__attribute__((visibility("default"))) size_t ggml_backend_dev_count(void) {
  return count_and_load();
}

/* The library that defines the real function. RTLD_NEXT would miss one that was opened locally. */
static void* open_ggml(void) {
  Dl_info self;
  struct link_map* library = NULL;
  dladdr1((void*)open_ggml, &self, (void**)&library, RTLD_DL_LINKMAP);
  while ((library = library->l_next) != NULL) {
    void* handle = dlopen(library->l_name, RTLD_LAZY | RTLD_NOLOAD);
    if (handle == NULL) continue;
    if (dlsym(handle, "ggml_backend_dev_get") != NULL) {
      /* The back end is linked to no ggml, and must find this one. */
      Dl_info found;
      dladdr(dlsym(handle, "ggml_backend_dev_get"), &found);
      dlclose(handle);
      return dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_GLOBAL);
    }
    dlclose(handle);
  }
  return NULL;
}

static void load_backend(void* ggml) {
  const char* path = getenv("MOEMESH_LLAMA_BACKEND");
  if (path == NULL) return;
  /* ggml would say why it failed only to a log that the program may have silenced. */
  if (dlopen(path, RTLD_NOW) == NULL) {
    fprintf(stderr,
            "moemesh: llama.cpp runs without moemesh: %s. Give this llama.cpp's own source to "
            "`moemesh llama --source DIR`\n",
            dlerror());
    return;
  }
  ((void* (*)(const char*))dlsym(ggml, "ggml_backend_load"))(path);
}

static size_t count_and_load(void) {
  /* Recursive, since loading may count the devices again. */
  static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
  static _Atomic(count_devices) after_loading;
  static void* ggml;
  static int has_tried;

  count_devices count = after_loading;
  if (count != NULL) return count();

  pthread_mutex_lock(&mutex);
  if (ggml == NULL) ggml = open_ggml();
  count = ggml == NULL ? NULL : (count_devices)dlsym(ggml, "ggml_backend_dev_count");
  if (count != NULL && count() > 0 && !has_tried) {
    has_tried = 1;
    load_backend(ggml);
    after_loading = count;
  }
  pthread_mutex_unlock(&mutex);
  return count == NULL ? 0 : count();
}

/* llama.cpp asks for all of a file's pages as it maps it, and rank 0 need not have room for them.
 */
__attribute__((visibility("default"))) void* mmap(void* address, size_t bytes, int rights,
                                                  int flags, int file, off_t offset) {
  const int is_whole_file = rights == PROT_READ && flags == (MAP_SHARED | MAP_POPULATE);
  if (is_whole_file && getenv("MOEMESH_LLAMA_RANKS") != NULL) flags = MAP_SHARED;
  return mmap64(address, bytes, rights, flags, file, offset);
}

/* The other ranks wait for rank 0 to join them, even if it only printed its help. */
static void dismiss_ranks(void) {
  const char* launched = getenv("MOEMESH_LLAMA_LAUNCHED");
  const char* claim = getenv("MOEMESH_LLAMA_RANKS");
  if (launched == NULL || atol(launched) != getpid() || claim == NULL || unlink(claim) != 0) return;
  const char* path = getenv("MOEMESH_LLAMA_LIBRARY");
  void* library = path == NULL ? NULL : dlopen(path, RTLD_NOW);
  if (library != NULL) ((int (*)(void*, void*))dlsym(library, "moemesh_lead"))(NULL, NULL);
}

__attribute__((constructor)) static void watch_for_exit(void) { atexit(dismiss_ranks); }
