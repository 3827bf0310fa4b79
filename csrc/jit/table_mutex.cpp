#include "jit/table_mutex.h"

#include <pthread.h>

namespace tlt::jit {
namespace {

// Never destroyed: other threads may still call while the process exits.
std::shared_mutex* mutex = new std::shared_mutex;
int generation = 0;

void start_child() {
  mutex = new std::shared_mutex;  // The old one knows its holder by the parent's thread number.
  ++generation;
}

[[maybe_unused]] const int kRegistered =
    pthread_atfork([] { mutex->lock(); }, [] { mutex->unlock(); }, start_child);

}  // namespace

std::shared_mutex& table_mutex() { return *mutex; }
int process_generation() { return generation; }

}  // namespace tlt::jit
