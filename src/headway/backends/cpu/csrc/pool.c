/* A phase costs each thread a few transfers of cache lines, however many threads there are.
 *
 * Nobody hands out shares. Items have *tickets*, which count up through all phases, so a thread
 * works out any share from the phase's first and last ticket. A thread that is still in an earlier
 * phase finds all of that one's tickets taken.
 *
 * Threads are in *teams* of neighbours. A team has its own copy of the phase and its own progress,
 * and only the thread that empties or finishes a team's shares reports to the pool.
 *
 * Two edges order all other memory. A phase's inputs reach a thread by its team's `end`, and an
 * item's results reach the caller by `unfinished`. Tickets have 64 bits, so they never wrap.
 */
#define _GNU_SOURCE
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

enum {
    CACHE_LINE = 128, /* Apple's, and Intel's CPUs fetch lines of 64 bytes in pairs */
    MIN_TEAM = 8,
    MAX_TEAMS = 64, /* the bits of `Progress.open` */
    SPINS_BEFORE_YIELD = 2048,
};

typedef _Atomic uint64_t Counter;

/* A team's parts are its threads' shares, and the pool's parts are its teams. During a phase, only
 * a thread that holds an item changes this, and that keeps the phase from ending. */
typedef struct {
    alignas(CACHE_LINE) _Atomic uint64_t open; /* a bit for each part that has items left to take */
    atomic_int unfinished;                     /* a team's items, or the pool's teams */
} Progress;

typedef struct {
    /* The phase's tickets, on which the team's idle threads spin. */
    alignas(CACHE_LINE) Counter first, end;
    Work *work; /* read only by a thread that holds an item */
    const void *job;
    Progress progress;
    alignas(CACHE_LINE) pthread_mutex_t lock;
    pthread_cond_t woken;
} Team;

typedef struct {
    /* Both count from the first ticket of this thread's share: all the items that have been taken,
     * and those of them that other threads took. A value below that ticket means none. */
    alignas(CACHE_LINE) Counter taken, stolen;
    Pool *pool;
    pthread_t handle;
} Worker;

struct Pool {
    int threads, team_size;
    pid_t owner;       /* a forked child has no workers: its caller does every item itself */
    atomic_uint wakes; /* counts waking and going to sleep, so it is odd while awake */
    atomic_bool closing;
#if defined(__linux__)
    bool is_confined;
    cpu_set_t cpus, callers_cpus;
#endif
    Progress progress; /* unused in a phase that one team runs */
    Team teams[MAX_TEAMS];
    Worker workers[];
};

/* A thread's copy of a phase, which may have ended. */
typedef struct {
    uint64_t first;
    int items, shares, teams;
} Phase;

static int smaller(int a, int b) { return a < b ? a : b; }

static int teams_of(const Pool *pool, int threads) {
    return (threads + pool->team_size - 1) / pool->team_size;
}

static Phase phase_of(const Pool *pool, uint64_t first, int items) {
    int shares = smaller(items, pool->threads);
    return (Phase){first, items, shares, teams_of(pool, shares)};
}

/* Shares past the phase's last are empty. */
static int first_item(Phase phase, int share) {
    return (int)((int64_t)phase.items * smaller(share, phase.shares) / phase.shares);
}

static void spin_once(unsigned *spins) {
    /* A long wait means that the awaited thread is off its core, and may be queued on this one. */
    if (++*spins % SPINS_BEFORE_YIELD == 0) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* most cores do not wait at `yield` */
#endif
}

/* ---- Running a phase ---- */

/* Takes one of the `count` tickets from `first` on. Returns how many were taken before, or -1. */
static int take_ticket(Counter *counter, uint64_t first, int count) {
    for (uint64_t seen = atomic_load(counter);;) {
        uint64_t next = seen < first ? first : seen;
        if (next >= first + (uint64_t)count) return -1;
        if (atomic_compare_exchange_weak(counter, &seen, next + 1)) return (int)(next - first);
    }
}

/* Returns whether that was the last open one. */
static bool close_part(Progress *progress, int part) {
    uint64_t bit = 1ull << part;
    return atomic_fetch_sub(&progress->open, bit) == bit;
}

/* Returns a part that is open and not among `tried`, or -1. Threads search from different places,
 * so that they do not all steal from one share. */
static int next_open_part(Progress *progress, uint64_t *tried, int from) {
    uint64_t open = atomic_load(&progress->open) & ~*tried, later = open >> from << from;
    if (!open) return -1;
    int part = __builtin_ctzll(later ? later : open);
    *tried |= 1ull << part;
    return part;
}

/* Other threads steal from the end of a share, so that its owner reads memory in order. */
static void run_share(Pool *pool, Phase phase, int share, int thread) {
    const Team *own = &pool->teams[thread / pool->team_size];
    Worker *owner = &pool->workers[share];
    int team = share / pool->team_size, place = share % pool->team_size;
    Progress *progress = &pool->teams[team].progress;
    int start = first_item(phase, share), count = first_item(phase, share + 1) - start, done = 0;
    uint64_t first = phase.first + (uint64_t)start;

    for (int taken; (taken = take_ticket(&owner->taken, first, count)) >= 0; done++) {
        int offset = share == thread ? done : count - 1 - take_ticket(&owner->stolen, first, count);
        if (taken == count - 1 && close_part(progress, place) && phase.teams > 1)
            close_part(&pool->progress, team);
        own->work(own->job, start + offset, thread);
    }
    if (done && atomic_fetch_sub(&progress->unfinished, done) == done && phase.teams > 1)
        atomic_fetch_sub(&pool->progress.unfinished, 1);
}

static void steal_from_team(Pool *pool, Phase phase, int team, int thread) {
    Progress *progress = &pool->teams[team].progress;
    uint64_t tried = 0;
    for (int place; (place = next_open_part(progress, &tried, thread % pool->team_size)) >= 0;)
        run_share(pool, phase, team * pool->team_size + place, thread);
}

static void run_items(Pool *pool, Phase phase, int thread) {
    int own = thread / pool->team_size;
    run_share(pool, phase, thread, thread);
    steal_from_team(pool, phase, own, thread);
    if (phase.teams == 1) return;
    uint64_t tried = 1ull << own;
    for (int team; (team = next_open_part(&pool->progress, &tried, thread % phase.teams)) >= 0;)
        steal_from_team(pool, phase, team, thread);
}

static void reset(Progress *progress, int parts, int unfinished) {
    atomic_store_explicit(&progress->open, UINT64_MAX >> (64 - parts), memory_order_relaxed);
    atomic_store_explicit(&progress->unfinished, unfinished, memory_order_relaxed);
}

/* Any thread may steal from any team, so all progress is reset before the first team starts. */
static void announce(Pool *pool, Phase phase, Work *work, const void *job) {
    if (phase.teams > 1) reset(&pool->progress, phase.teams, phase.teams);
    for (int t = 0; t < phase.teams; t++) {
        int share = t * pool->team_size, shares = smaller(pool->team_size, phase.shares - share);
        int items = first_item(phase, share + shares) - first_item(phase, share);
        reset(&pool->teams[t].progress, shares, items);
    }
    for (Team *team = pool->teams; team < pool->teams + phase.teams; team++) {
        team->work = work;
        team->job = job;
        atomic_store_explicit(&team->first, phase.first, memory_order_relaxed);
        atomic_store_explicit(&team->end, phase.first + phase.items, memory_order_release);
    }
}

void pool_run(Pool *pool, Work *work, const void *job, int items) {
    if (items <= 1 || pool->threads == 1) {
        for (int item = 0; item < items; item++) work(job, item, 0);
        return;
    }
    Phase phase = phase_of(pool, atomic_load(&pool->teams[0].end), items);
    announce(pool, phase, work, job);
    run_items(pool, phase, 0);
    Progress *all = phase.teams > 1 ? &pool->progress : &pool->teams[0].progress;
    for (unsigned spins = 0; atomic_load(&all->unfinished) > 0;) spin_once(&spins);
}

/* Runs the phases that have a share for this thread, until the pool goes to sleep. */
static void run_phases(Pool *pool, int thread, unsigned wakes, uint64_t *last_end) {
    Team *team = &pool->teams[thread / pool->team_size];
    for (unsigned spins = 0; atomic_load(&pool->wakes) == wakes; spin_once(&spins)) {
        /* `first` is read second. If a later phase wrote it, it is at least `end`: no share. */
        uint64_t end = atomic_load(&team->end), first = atomic_load(&team->first);
        if (end == *last_end || first + (uint64_t)thread >= end) continue;
        *last_end = end;
        spins = 0;
        run_items(pool, phase_of(pool, first, (int)(end - first)), thread);
    }
}

/* ---- Sleeping and waking ---- */

static void wake_team(Team *team) {
    pthread_mutex_lock(&team->lock); /* a thread may be between its check and its wait */
    pthread_mutex_unlock(&team->lock);
    pthread_cond_broadcast(&team->woken);
}

/* Returns the pool's `wakes`, or 0 when it is closing. */
static unsigned sleep_until_woken(Pool *pool, Team *team) {
    unsigned wakes;
    pthread_mutex_lock(&team->lock);
    while ((wakes = atomic_load(&pool->wakes)) % 2 == 0 && !atomic_load(&pool->closing))
        pthread_cond_wait(&team->woken, &team->lock);
    pthread_mutex_unlock(&team->lock);
    return atomic_load(&pool->closing) ? 0 : wakes;
}

/* Thread n wakes team n. Waking a thread takes microseconds, so one thread cannot wake them all. */
static void *run_worker(void *argument) {
    Worker *self = argument;
    Pool *pool = self->pool;
    int thread = (int)(self - pool->workers);
    Team *team = &pool->teams[thread / pool->team_size];
    uint64_t last_end = 0;
    for (unsigned wakes; (wakes = sleep_until_woken(pool, team));) {
        if (thread < teams_of(pool, pool->threads)) wake_team(&pool->teams[thread]);
        run_phases(pool, thread, wakes, &last_end);
    }
    return NULL;
}

/* The caller gets its own CPUs back after each step, since it may be a user's thread. */
static void confine_caller(Pool *pool, bool in_step) {
#if defined(__linux__)
    if (!pool->is_confined) return;
    if (in_step) sched_getaffinity(0, sizeof(cpu_set_t), &pool->callers_cpus);
    sched_setaffinity(0, sizeof(cpu_set_t), in_step ? &pool->cpus : &pool->callers_cpus);
#endif
}

void pool_wake(Pool *pool) {
    if (pool->owner != getpid()) return;
    confine_caller(pool, true);
    atomic_fetch_or(&pool->wakes, 1);
    wake_team(&pool->teams[0]);
}

void pool_sleep(Pool *pool) {
    if (atomic_load(&pool->wakes) % 2 == 0) return;
    atomic_fetch_add(&pool->wakes, 1);
    confine_caller(pool, false);
}

/* ---- Starting and ending ---- */

/* Ends the workers below `started`. */
static void close_pool(Pool *pool, int started) {
    int teams = teams_of(pool, pool->threads);
    atomic_store(&pool->closing, true);
    for (int t = 0; t < teams; t++) wake_team(&pool->teams[t]);
    for (int t = 1; t < started; t++) pthread_join(pool->workers[t].handle, NULL);
    for (int t = 0; t < teams; t++) {
        pthread_cond_destroy(&pool->teams[t].woken);
        pthread_mutex_destroy(&pool->teams[t].lock);
    }
}

Pool *pool_create(int threads) {
    size_t size = sizeof(Pool) + (size_t)threads * sizeof(Worker);
    Pool *pool = aligned_alloc(CACHE_LINE, size);
    if (!pool) return NULL;
    memset(pool, 0, size);
    pool->threads = threads;
    pool->team_size = threads <= MIN_TEAM * MAX_TEAMS ? MIN_TEAM : MAX_THREADS / MAX_TEAMS;
    pool->owner = getpid();
    for (int t = 0; t < teams_of(pool, threads); t++) {
        pthread_mutex_init(&pool->teams[t].lock, NULL);
        pthread_cond_init(&pool->teams[t].woken, NULL);
    }
    for (int t = 1; t < threads; t++) {
        pool->workers[t].pool = pool;
        if (pthread_create(&pool->workers[t].handle, NULL, run_worker, &pool->workers[t]) != 0) {
            close_pool(pool, t);
            free(pool);
            return NULL;
        }
    }
    return pool;
}

void pool_destroy(Pool *pool) {
    if (pool->owner == getpid()) close_pool(pool, pool->threads);
    free(pool);
}

/* Threads share the CPUs and are not pinned one to each, so that one can move away from HTTP. */
void pool_confine(Pool *pool, const int cpus[], int count) {
#if defined(__linux__)
    CPU_ZERO(&pool->cpus);
    for (int i = 0; i < count; i++) CPU_SET(cpus[i], &pool->cpus);
    for (int t = 1; t < pool->threads; t++)
        pthread_setaffinity_np(pool->workers[t].handle, sizeof(cpu_set_t), &pool->cpus);
    pool->is_confined = true;
#endif
}
