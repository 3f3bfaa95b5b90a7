/* A pool of threads that run the phases of a step.
 *
 * A phase is a number of items. Each thread starts on its own contiguous share and then steals
 * what is left of the others'. The phase ends when its items are done, not when every thread has
 * arrived, so a thread that wakes late or loses its core delays at most the item that it holds.
 */
#pragma once

enum { MAX_THREADS = 1024 };

typedef struct Pool Pool;

/* Runs one item. `thread` is below the pool's size, and 0 is the caller of pool_run. */
typedef void Work(const void *job, int item, int thread);

/* Returns NULL if memory or threads ran out. */
Pool *pool_create(int threads);
void pool_destroy(Pool *pool);

/* Keeps the threads on these CPUs, where the system allows it, and so the caller too between
 * pool_wake and pool_sleep. */
void pool_confine(Pool *pool, const int cpus[], int count);

/* The threads spin between pool_wake and pool_sleep, and sleep otherwise. */
void pool_wake(Pool *pool);
void pool_sleep(Pool *pool);

void pool_run(Pool *pool, Work *work, const void *job, int items);
