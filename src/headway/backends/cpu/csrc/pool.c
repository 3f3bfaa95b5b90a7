#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CACHE_LINE = 64, SPINS_BEFORE_YIELD = 2048 };

typedef struct {
    /* The items left of this thread's share: the next in the low half, the end in the high. */
    alignas(CACHE_LINE) _Atomic uint64_t share;
    Pool *pool;
    pthread_t handle;
} Worker;

struct Pool {
    /* Read only by a thread that holds an item, which keeps the phase from ending. */
    Work *work;
    const void *job;
    alignas(CACHE_LINE) atomic_int unfinished;
    /* Counts phases, so that idle threads spin on one cache line. */
    alignas(CACHE_LINE) atomic_uint phase;
    atomic_bool awake;
    bool closing;
    int threads;
    pid_t owner; /* a forked child has no workers: its caller does every item itself */
    pthread_mutex_t lock;
    pthread_cond_t woken;
    Worker workers[];
};

static void spin_once(unsigned *spins) {
    /* A long wait means that the awaited thread is off its core, and may be queued on this one. */
    if (++*spins % SPINS_BEFORE_YIELD == 0) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Takes an item, or returns -1. Other threads steal from the end of a share, so that its owner
 * reads memory in order. */
static int claim(Worker *from, bool own) {
    uint64_t share = atomic_load(&from->share);
    for (;;) {
        uint32_t next = (uint32_t)share, end = (uint32_t)(share >> 32);
        if (next >= end) return -1;
        uint64_t rest = own ? share + 1 : share - (1ull << 32);
        if (atomic_compare_exchange_weak(&from->share, &share, rest))
            return (int)(own ? next : end - 1);
    }
}

static void run_items(Pool *pool, int thread) {
    int done = 0;
    for (int offset = 0; offset < pool->threads; offset++) {
        Worker *from = &pool->workers[(thread + offset) % pool->threads];
        for (int item; (item = claim(from, offset == 0)) >= 0; done++)
            pool->work(pool->job, item, thread);
    }
    if (done) atomic_fetch_sub(&pool->unfinished, done);
}

/* Returns false when the pool is closing. */
static bool sleep_until_woken(Pool *pool) {
    pthread_mutex_lock(&pool->lock);
    while (!atomic_load(&pool->awake) && !pool->closing)
        pthread_cond_wait(&pool->woken, &pool->lock);
    bool open = !pool->closing;
    pthread_mutex_unlock(&pool->lock);
    return open;
}

static void *run_worker(void *argument) {
    Worker *self = argument;
    Pool *pool = self->pool;
    unsigned seen = 0;
    while (sleep_until_woken(pool)) {
        for (unsigned spins = 0; atomic_load(&pool->awake);) {
            unsigned phase = atomic_load(&pool->phase);
            if (phase == seen) {
                spin_once(&spins);
                continue;
            }
            seen = phase;
            spins = 0;
            run_items(pool, (int)(self - pool->workers));
        }
    }
    return NULL;
}

Pool *pool_create(int threads) {
    size_t size = sizeof(Pool) + (size_t)threads * sizeof(Worker);
    Pool *pool = aligned_alloc(CACHE_LINE, size);
    if (!pool) return NULL;
    memset(pool, 0, size);
    pool->owner = getpid();
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->woken, NULL);
    for (pool->threads = 1; pool->threads < threads; pool->threads++) {
        Worker *worker = &pool->workers[pool->threads];
        worker->pool = pool;
        if (pthread_create(&worker->handle, NULL, run_worker, worker) != 0) {
            pool_destroy(pool);
            return NULL;
        }
    }
    return pool;
}

void pool_destroy(Pool *pool) {
    if (pool->owner == getpid()) {
        pthread_mutex_lock(&pool->lock);
        pool->closing = true;
        pthread_mutex_unlock(&pool->lock);
        pthread_cond_broadcast(&pool->woken);
        for (int t = 1; t < pool->threads; t++) pthread_join(pool->workers[t].handle, NULL);
        pthread_cond_destroy(&pool->woken);
        pthread_mutex_destroy(&pool->lock);
    }
    free(pool);
}

void pool_wake(Pool *pool) {
    if (pool->owner != getpid()) return;
    pthread_mutex_lock(&pool->lock);
    atomic_store(&pool->awake, true);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&pool->woken);
}

void pool_sleep(Pool *pool) { atomic_store(&pool->awake, false); }

void pool_run(Pool *pool, Work *work, const void *job, int items) {
    if (items <= 1) {
        if (items == 1) work(job, 0, 0);
        return;
    }
    pool->work = work;
    pool->job = job;
    atomic_store_explicit(&pool->unfinished, items, memory_order_relaxed);
    for (int t = 0; t < pool->threads; t++) {
        uint64_t next = (uint64_t)items * t / pool->threads;
        uint64_t end = (uint64_t)items * (t + 1) / pool->threads;
        atomic_store_explicit(&pool->workers[t].share, next | end << 32, memory_order_release);
    }
    atomic_fetch_add(&pool->phase, 1);
    run_items(pool, 0);
    for (unsigned spins = 0; atomic_load(&pool->unfinished) > 0;) spin_once(&spins);
}
