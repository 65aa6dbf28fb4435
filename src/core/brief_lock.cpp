#include "core/brief_lock.h"

#include <pthread.h>

namespace moemesh {
namespace {

std::mutex brief_mutex;

[[maybe_unused]] const int kHeldAcrossForks = pthread_atfork(
    [] { brief_mutex.lock(); }, [] { brief_mutex.unlock(); }, [] { brief_mutex.unlock(); });

}  // namespace

std::unique_lock<std::mutex> brief_lock() { return std::unique_lock(brief_mutex); }

}  // namespace moemesh
