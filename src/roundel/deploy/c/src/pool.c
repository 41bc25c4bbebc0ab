/* Gives the generated thread pool its threads, and the semaphores on which they sleep. */
#include "program.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdalign.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct Worker {
  struct Worker *next;
  pthread_t thread;
  sem_t semaphore;
  int32_t (*serve)(void *);
  void *slot;
} Worker;

struct Pool {
  Buffer memory;
  Function parallel_for;
  int32_t (*stop_workers)(int64_t *words);
  Worker *workers;
  /* The process that started the workers. A forked child has none of them. */
  pid_t process;
  /* The generated code's state. */
  alignas(64) int64_t words[];
};

NNFW_STATUS roundel_create_pool(Pool **created, const Image *support, size_t bytes, Error *error) {
  Function parallel_for = roundel_image_function(support, "roundel_share");
  Function stop_workers = roundel_image_function(support, "roundel_stop_workers");
  if (!parallel_for || !stop_workers) return roundel_damaged(error, "it has no thread pool");
  Buffer memory = {0};
  if (!roundel_reserve_buffer(&memory, sizeof(Pool) + bytes, false)) {
    return roundel_out_of_memory(error);
  }
  Pool *pool = *created = (Pool *)memory.data;
  pool->memory = memory;
  pool->parallel_for = parallel_for;
  pool->stop_workers = (int32_t(*)(int64_t *))stop_workers;
  return OK;
}

void roundel_attach_pool(Pool *pool, int64_t *slots) {
  slots[0] = AS_SLOT(pool->parallel_for);
  slots[1] = AS_SLOT(pool->words);
}

static void *work(void *argument) {
  Worker *worker = argument;
  worker->serve(worker->slot);
  return NULL;
}

int32_t roundel_start_worker(int64_t *words, int32_t (*serve)(void *), void *slot, void **lock) {
  Pool *pool = (Pool *)((char *)words - offsetof(Pool, words));
  if (pool->workers && pool->process != getpid()) return -1;
  Worker *worker = malloc(sizeof *worker);
  if (!worker) return -1;
  *worker = (Worker){.next = pool->workers, .serve = serve, .slot = slot};
  *lock = &worker->semaphore;
  sem_init(&worker->semaphore, 0, 0);
  if (pthread_create(&worker->thread, NULL, work, worker)) {
    free(worker);
    return -1;
  }
  pool->workers = worker;
  pool->process = getpid();
  return 0;
}

void roundel_wait(void *lock) {
  while (sem_wait(lock) && errno == EINTR) continue;
}

void roundel_wake(void *lock) { sem_post(lock); }

void roundel_destroy_pool(Pool *pool) {
  if (!pool) return;
  bool has_threads = pool->workers && pool->process == getpid();
  if (has_threads) pool->stop_workers(pool->words);
  while (pool->workers) {
    Worker *worker = pool->workers;
    pool->workers = worker->next;
    if (has_threads) pthread_join(worker->thread, NULL);
    sem_destroy(&worker->semaphore);
    free(worker);
  }
  Buffer memory = pool->memory;
  roundel_free_buffer(&memory);
}
