/* The primitives that both AVX2 builds share. */
#pragma once

#define LANES 8
#define TILE_ROWS 6
#define TILE_STRIPS 1
#define NARROWS 0
#define ROWS_AT_ONCE 2
#define DOTS_I16 1
#define ATTENDS_IN_I16 1
#include "../body/vector.h"

/* The tile needs all 16 registers. With an intrinsic, the compiler moves the sums and spills. */
INLINE vec multiply_add(vec a, vec b, vec c) {
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
    return c;
}

INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm256_min_ps(a, b); }
INLINE vec load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

INLINE uvec load_i8(const void *from) { return (uvec)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }

INLINE svec load_i8_pairs(const void *from) {
    return (svec)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
}

INLINE uvec look_up_bytes(const void *table, uvec indices) {
    __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128(table));
    return (uvec)_mm256_shuffle_epi8(entries, (__m256i)indices);
}

INLINE uvec look_up_quad(const uint32_t *grid, int size, uvec indices, bool high) {
    return (uvec)_mm256_i32gather_epi32((const int *)grid, (__m256i)half_of(indices, high), 4);
}

INLINE void store_f16(void *to, vec v) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void store_i16(void *to, vec v) {
    __m256i words = _mm256_cvtps_epi32(v);
    _mm_storeu_si128(
        to, _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}

/* Volatile, or the compiler reorders a tile and runs out of registers. */
INLINE vec dot_i16(vec inputs, vec weights, vec sums) {
#if DOTS_QUADS
    __asm__ volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(inputs), "x"(weights));
#else /* these two do twice the work of an FMA, and use more of the ports */
    vec products;
    __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                     : "+x"(sums), "=&x"(products)
                     : "x"(inputs), "x"(weights));
#endif
    return sums;
}
