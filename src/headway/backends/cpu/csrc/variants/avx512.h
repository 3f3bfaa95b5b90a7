/* The primitives that all AVX-512 builds share. */
#pragma once

#define LANES 16
#define TILE_ROWS 8
#define TILE_STRIPS 2
#define ATTENDS_IN_I16 1
#define ROWS_AT_ONCE 4
#include "../body/vector.h"

INLINE vec multiply_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE vec load_f16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }

INLINE void store_f16(void *to, vec v) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE uvec load_i8(const void *from) { return (uvec)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }

INLINE svec load_i8_pairs(const void *from) {
    return (svec)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from));
}

INLINE vec dot_i16(vec inputs, vec weights, vec sums) {
#if DOTS_QUADS
    /* Volatile, or the compiler reorders a tile and runs out of registers. */
    __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
#else
    vec products;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
            : "+v"(sums), "=&v"(products)
            : "v"(inputs), "v"(weights));
#endif
    return sums;
}

INLINE uvec look_up_bytes(const void *table, uvec indices) {
    __m512i entries = _mm512_broadcast_i32x4(_mm_loadu_si128(table));
    return (uvec)_mm512_shuffle_epi8(entries, (__m512i)indices);
}

/* A permutation looks up 64 folded entries, and each higher bit of the index chooses between two
 * results. Calls for the two halves share that work, and are several times faster than gathers. */
INLINE uvec look_up_quad(const uint32_t *grid, int size, uvec indices, bool high) {
    const uint32_t *folded = grid + size;
    __m512i found[8], places = (__m512i)indices;
    UNROLLED_FOR (int i = 0; i < size / 64; i++)
        found[i] = _mm512_permutex2var_epi16(_mm512_loadu_si512(folded + 32 * i), places,
                                             _mm512_loadu_si512(folded + 32 * i + 16));
    UNROLLED_FOR (int step = 1; step < size / 64; step *= 2) {
        __mmask32 is_set = _mm512_test_epi16_mask(places, _mm512_set1_epi16(64 * step));
        UNROLLED_FOR (int i = 0; i < size / 64; i += 2 * step)
            found[i] = _mm512_mask_blend_epi16(is_set, found[i], found[i + step]);
    }
    uvec entries = half_of((uvec)found[0], high);
    return (entries | entries << 12) & 0x0f0f0f0f;
}

INLINE void store_i16(void *to, vec v) {
    _mm256_storeu_si256(to, _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(v)));
}

#if DOTS_QUADS
INLINE ivec dot_quad(uvec weights, uvec inputs, ivec sums) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
}
#else
#include "pairs.h"
#endif
