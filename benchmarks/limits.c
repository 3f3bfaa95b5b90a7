// Prints this machine's limits as JSON: how fast all its cores together can read memory, and how
// fast they can multiply and add in fp32. Each is the best of several passes, since noise can only
// slow a pass down. Build with -O2 -march=native -ffp-contract=fast -fopenmp.

#define _DEFAULT_SOURCE
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

typedef float vec __attribute__((vector_size(LANES * sizeof(float))));

enum {
    HUGE_PAGE = 2 << 20,
    BUFFER_BYTES = 129 * HUGE_PAGE,  // 270 MB: the size of the benchmark model's weights
    PASSES = 10,
    CHAINS = 12,  // enough independent sums to hide the latency, and few enough for the registers
    STEPS = 20 * 1000 * 1000,
};

// Results are stored here so that the compiler cannot drop the work behind them.
static _Thread_local volatile vec sink;

// Reads `count` vectors as `streams` sequential runs at once.
static inline __attribute__((always_inline)) void read_all(const vec *data, size_t count,
                                                           int streams) {
    const size_t length = count / streams;
    vec sums[8] = {0};
    for (size_t i = 0; i + 8 <= length; i += 8)
#pragma GCC unroll 8
        for (int s = 0; s < streams; s++)
#pragma GCC unroll 8
            for (int j = 0; j < 8; j++) sums[j] += data[s * length + i + j];
    for (int j = 0; j < 8; j++) sink = sums[j];
}

static double bytes_per_second(const vec *buffer, int threads, int streams) {
    const size_t share = BUFFER_BYTES / sizeof(vec) / threads;
    const double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    read_all(buffer + share * omp_get_thread_num(), share, streams);
    return BUFFER_BYTES / (omp_get_wtime() - start);
}

static void multiply_add(void) {
    const vec scale = sink * 0.0f + 0.5f, offset = sink * 0.0f + 1.0f;  // not known when compiled
    vec chains[CHAINS];
    for (int c = 0; c < CHAINS; c++) chains[c] = offset * (float)c;
    for (int step = 0; step < STEPS; step++)
#pragma GCC unroll 12
        for (int c = 0; c < CHAINS; c++) chains[c] = chains[c] * scale + offset;
    for (int c = 0; c < CHAINS; c++) sink = chains[c];
}

static double flops(int threads) {
    const double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    multiply_add();
    return 2.0 * LANES * CHAINS * STEPS * threads / (omp_get_wtime() - start);
}

static double max(double a, double b) { return a > b ? a : b; }

int main(void) {
    const int threads = omp_get_num_procs();
    vec *buffer = aligned_alloc(HUGE_PAGE, BUFFER_BYTES);
    if (buffer == NULL) {
        perror("aligned_alloc");
        return 1;
    }
    madvise(buffer, BUFFER_BYTES, MADV_HUGEPAGE);
    memset(buffer, 0x3c, BUFFER_BYTES);  // untouched pages would all be one page of zeros

    double best_read = 0, best_flops = 0;
    for (int pass = 0; pass < PASSES; pass++) {
        // Some prefetchers fill the memory bus only when they have several runs to follow.
        for (int streams = 1; streams <= 8; streams *= 2)
            best_read = max(best_read, bytes_per_second(buffer, threads, streams));
        best_flops = max(best_flops, flops(threads));
    }
    printf("{\"read_bytes_per_second\": %.0f, \"flops\": %.0f}\n", best_read, best_flops);
    free(buffer);
    return 0;
}
