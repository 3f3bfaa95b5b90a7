/* The vector type of one build, and what every instruction set does the same way.
 * The including file defines LANES. */
#pragma once

#include <math.h>
#include <string.h>

#include "../kernels.h"

#if !defined(DOTS_LANES)
#define DOTS_LANES 0
#endif

#define INLINE static inline __attribute__((always_inline))
#if defined(__SANITIZE_ADDRESS__) /* instrumenting the unrolled tiles takes minutes */
#define UNROLLED_FOR(...) for (__VA_ARGS__)
#elif defined(__clang__) /* given a count, it unrolls too late to keep the sums in registers */
#define UNROLLED_FOR(...) _Pragma("clang loop unroll(full)") for (__VA_ARGS__)
#else
#define UNROLLED_FOR(...) _Pragma("GCC unroll 16") for (__VA_ARGS__)
#endif
#define ROLLED_FOR(...) _Pragma("GCC unroll 1") for (__VA_ARGS__)
/* With short vectors, some loops are too long to unroll: they would take most of the time to
 * compile, and fill the instruction cache. */
#if LANES > 4
#define UNROLLED_IF_WIDE UNROLLED_FOR
#else
#define UNROLLED_IF_WIDE ROLLED_FOR
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef int16_t svec __attribute__((vector_size(4 * LANES)));
typedef uint8_t bvec __attribute__((vector_size(4 * LANES)));
typedef uvec unaligned_uvec __attribute__((aligned(1), may_alias));

enum { STRIP_VECS = STRIP / LANES, PANEL_VECS = PANEL / LANES };

INLINE vec splat(float value) { return value - (vec){0}; }

INLINE vec load(const void *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(void *to, vec v) { memcpy(to, &v, sizeof v); }

INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

INLINE vec keep(ivec mask, vec v) { return (vec)(mask & (ivec)v); }

INLINE uvec half_of(uvec words, bool high) { return high ? words >> 16 : words & 0xffff; }

INLINE float lane_sum(vec v) {
    float sum = v[0];
    UNROLLED_FOR (int i = 1; i < LANES; i++) sum += v[i];
    return sum;
}

INLINE float lane_max(vec v) {
    float top = v[0];
    UNROLLED_FOR (int i = 1; i < LANES; i++) top = v[i] > top ? v[i] : top;
    return top;
}

INLINE ivec lane_indices(void) {
    ivec indices;
    UNROLLED_FOR (int i = 0; i < LANES; i++) indices[i] = i;
    return indices;
}

/* Lane i gets lane i ^ step. */
INLINE vec swap_lanes(vec v, int step) {
#if defined(__clang__)
    vec swapped;
    UNROLLED_FOR (int i = 0; i < LANES; i++) swapped[i] = v[i ^ step];
    return swapped;
#else
    return __builtin_shuffle(v, lane_indices() ^ step);
#endif
}
