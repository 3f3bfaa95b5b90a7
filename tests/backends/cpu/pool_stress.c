/* pool_stress THREADS PHASES: exits with 0 if every item of every phase ran once, within it. */
#include <assert.h>
#include <sched.h>
#include <stdlib.h>

#include "pool.h"

enum { MOST_ITEMS = 5 * MAX_THREADS, PHASES_A_STEP = 10 };

/* None of this is atomic, so ThreadSanitizer also checks that the pool orders it. */
static int threads, last_phase[MOST_ITEMS], runs[MOST_ITEMS], items_by[MAX_THREADS];

static void work(const void *job, int item, int thread) {
    int phase = *(const int *)job;
    assert(thread >= 0 && thread < threads);
    if ((phase + item) % 5 == 0) sched_yield(); /* loses its core while it holds the item */
    last_phase[item] = phase;
    runs[item]++;
    items_by[thread]++;
}

int main(int count, char **arguments) {
    threads = atoi(arguments[1]);
    Pool *pool = pool_create(threads);
    long total = 0;
    for (int phase = 0, phases = atoi(arguments[2]); phase < phases; phase++) {
        if (phase % PHASES_A_STEP == 0) {
            pool_sleep(pool);
            if (phase / PHASES_A_STEP % 4 != 3) pool_wake(pool); /* or the workers stay asleep */
        }
        int items = rand() % (phase % 2 ? 5 * threads : threads + 2);
        pool_run(pool, work, &phase, items);
        for (int i = 0; i < MOST_ITEMS; runs[i++] = 0)
            assert(i < items ? runs[i] == 1 && last_phase[i] == phase : runs[i] == 0);
        total += items;
    }
    pool_sleep(pool);
    pool_destroy(pool);
    assert(threads == 1 || items_by[0] < total);
    return 0;
}
