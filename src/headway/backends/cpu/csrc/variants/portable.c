/* 128-bit vectors, which every 64-bit CPU has. On Arm they are NEON's. */
#define NARROWS 0
#define ROWS_AT_ONCE 1
#define DOTS_I16 0
#define DOTS_QUADS 0

#if defined(__aarch64__)
#include "neon.h"
#else
#define LANES 4
#define TILE_ROWS 2
#define TILE_STRIPS 1
#include "../body/vector.h"

typedef half hvec __attribute__((vector_size(2 * LANES)));

INLINE vec multiply_add(vec a, vec b, vec c) { return a * b + c; }
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }
INLINE vec smaller(vec a, vec b) { return choose(a < b, a, b); }

/* Moved 13 bits up, a float16's magnitude reads as a float32 that is 2^112 times too small. */
INLINE vec load_f16(const void *from) {
    hvec halves;
    memcpy(&halves, from, sizeof halves);
    uvec bits = __builtin_convertvector(halves, uvec);
    uvec magnitude = (uvec)((vec)((bits & 0x7fff) << 13) * 0x1p112f);
    uvec not_finite = (uvec)((bits & 0x7c00) == 0x7c00) & 0x7f800000;
    return (vec)(magnitude | not_finite | (bits & 0x8000) << 16);
}

/* For values within float16's range. Rounds to the nearest, and to even on a tie. */
INLINE void store_f16(void *to, vec v) {
    uvec bits = (uvec)((vec)((uvec)v & 0x7fffffff) * 0x1p-112f);
    uvec rounded = (bits + 0xfff + (bits >> 13 & 1)) >> 13;
    hvec halves = __builtin_convertvector(rounded | ((uvec)v >> 16 & 0x8000), hvec);
    memcpy(to, &halves, sizeof halves);
}

/* Out of line, since each use would be sixteen loads and stores. */
__attribute__((noinline)) static uvec look_up_bytes(const uint8_t *table, uvec indices) {
    bvec bytes = (bvec)indices;
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = table[bytes[i]];
    return (uvec)bytes;
}

INLINE uvec load_i8(const void *from) {
    const int8_t *bytes = from;
    return (uvec)(ivec){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE svec load_i8_pairs(const void *from) {
    int8_t __attribute__((vector_size(2 * LANES))) bytes;
    memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(bytes, svec);
}

INLINE uvec look_up_quad(const uint32_t *grid, int size, uvec indices, bool high) {
    uvec i = half_of(indices, high);
    return (uvec){grid[i[0]], grid[i[1]], grid[i[2]], grid[i[3]]};
}
#endif

INLINE svec multiply_pair(uvec weights, uvec inputs) {
    svec even = (svec)(inputs << 8) >> 8, odd = (svec)inputs >> 8;
    return ((svec)weights & 0xff) * even + ((svec)weights >> 8 & 0xff) * odd;
}

INLINE svec dot_pair(uvec weights, uvec inputs, svec sums) {
    return sums + multiply_pair(weights, inputs);
}

INLINE ivec widen_pairs(svec sums, short factor) {
    return (((ivec)((uvec)sums << 16) >> 16) + ((ivec)sums >> 16)) * factor;
}

#include "../body/body.h"

static bool supported(void) { return true; }

const Kernels portable_kernels = KERNELS("portable", supported);
