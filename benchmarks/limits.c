// Prints this machine's limits as JSON: how fast all its cores together can read memory, and how
// many products they make in a second with each type's best instruction. Each is the best of several
// passes, since noise can only slow a pass down. Build with -O2 -march=native -ffp-contract=fast
// -fopenmp.

#define _DEFAULT_SOURCE
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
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
    BUFFER_BYTES = 512 * HUGE_PAGE,  // about the size of the dense model's file
    PASSES = 3,
    CHAINS = 12,  // enough independent sums to hide the latency, and few enough for the registers
    STEPS = 5 * 1000 * 1000,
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

typedef enum { FP32, BF16, INT8, TYPES } Type;

// Adds `*count` products to each lane. A type that has no instruction of its own is multiplied in
// fp32, or with AVX2's two steps for bytes.
static inline __attribute__((always_inline)) vec add_products(Type type, vec sums, vec a, vec b,
                                                              int *count) {
#if defined(__AVX512BF16__)
    if (type == BF16) {
        __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
        return *count = 2, sums;
    }
#endif
#if defined(__AVX512VNNI__)
    if (type == INT8) {
        __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
        return *count = 4, sums;
    }
#elif defined(__AVX2__)
    if (type == INT8) {
        vec pairs;
        __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
                : "+x"(sums), "=&x"(pairs)
                : "x"(a), "x"(b));
        return *count = 4, sums;
    }
#endif
    return *count = 1, sums * a + b;
}

static inline __attribute__((always_inline)) double multiply(Type type) {
    const vec scale = sink * 0.0f + 0.5f, offset = sink * 0.0f + 1.0f;  // not known when compiled
    vec chains[CHAINS];
    int products = 0;
#pragma GCC unroll 12
    for (int c = 0; c < CHAINS; c++) chains[c] = offset * (float)c;
    for (int step = 0; step < STEPS; step++)
#pragma GCC unroll 12
        for (int c = 0; c < CHAINS; c++)
            chains[c] = add_products(type, chains[c], scale, offset, &products);
#pragma GCC unroll 12
    for (int c = 0; c < CHAINS; c++) sink = chains[c];
    return (double)products * LANES * CHAINS * STEPS;
}

static double products_per_second(Type type, int threads) {
    const double start = omp_get_wtime();
    double products = 0;
#pragma omp parallel num_threads(threads) reduction(+ : products)
    products = type == FP32 ? multiply(FP32) : type == BF16 ? multiply(BF16) : multiply(INT8);
    return products / (omp_get_wtime() - start);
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
    // Pages that are untouched or alike may share memory, which would then stay in the cache.
    for (size_t i = 0; i < BUFFER_BYTES / sizeof(vec); i++) buffer[i] = (vec){0} + (float)i;

    double best_read = 0, best[TYPES] = {0};
    for (int pass = 0; pass < PASSES; pass++) {
        // Some prefetchers fill the memory bus only when they have several runs to follow.
        for (int streams = 1; streams <= 8; streams *= 2)
            best_read = max(best_read, bytes_per_second(buffer, threads, streams));
        for (Type type = FP32; type < TYPES; type++)
            best[type] = max(best[type], products_per_second(type, threads));
    }
    printf("{\"read_bytes\": %.0f, \"fp32_products\": %.0f, \"bf16_products\": %.0f, "
           "\"int8_products\": %.0f}\n",
           best_read, best[FP32], best[BF16], best[INT8]);
    free(buffer);
    return 0;
}
