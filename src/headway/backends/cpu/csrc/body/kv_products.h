/* Attention's inner loop: a few rows of inputs times a block of each of a few strips. A block is
 * STRIP rows of a strip: 16 columns of a page's keys, or of its values.
 *
 * On x86, products with a cache of integers are in int16, which does twice the multiplications of
 * float32 in an instruction. Their sums are exact.
 */
#pragma once

#include "kv_cache.h"

_Static_assert(2 * TILE_STRIPS <= MAX_STRIPS, "the scratch has room for MAX_STRIPS");

/* Integers if the type multiplies_integers. */
typedef struct {
    vec v[TILE_ROWS][MAX_STRIPS * STRIP_VECS];
} StripSums;

/* Few rows take more strips, which hides the latency of each sum. */
INLINE int strips_for(int rows) { return 2 * rows <= TILE_ROWS ? 2 * TILE_STRIPS : TILE_STRIPS; }

INLINE size_t block_bytes(KVType type) { return STRIP * STRIP * kv_type_size(type); }

/* Copies a query that has been prepared into row `r` of a tile's inputs. */
INLINE void place_query(Inputs *inputs, int r, const float *q, int head_dim, KVType type) {
    for (int i = 0; i < head_dim / STRIP; i++)
        if (multiplies_integers(type))
            memcpy(inputs[i].rows[r], (const half *)q + i * STRIP, STRIP * sizeof(half));
        else memcpy(inputs[i].rows[r], q + i * STRIP, STRIP * sizeof(float));
}

INLINE void clear_sums(StripSums *sums, int rows, int strips) {
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int j = 0; j < strips * STRIP_VECS; j++) sums->v[r][j] = splat(0);
}

INLINE vec sum_as_floats(KVType type, vec sum) {
    return multiplies_integers(type) ? __builtin_convertvector((ivec)sum, vec) : sum;
}

/* LANES columns of a pair of a block's rows: both as int16, or one of them as floats. */
INLINE vec load_columns(KVType type, const char *pair, int column, bool second) {
    if (type == KV_F16) return load_f16((const half *)pair + second * STRIP + column);
    const char *from = pair + 2 * column * kv_type_size(type);
    ivec both = type == KV_I8 ? (ivec)load_i8_pairs(from) : (ivec)load(from);
    if (multiplies_integers(type)) return (vec)both;
    return __builtin_convertvector((second ? both : (ivec)((uvec)both << 16)) >> 16, vec);
}

INLINE vec add_product(KVType type, vec input, vec columns, vec sums) {
#if ATTENDS_IN_I16
    if (multiplies_integers(type)) return dot_i16(input, columns, sums);
#endif
    return multiply_add(input, columns, sums);
}

/* Adds the products of each row's word `k` with what `load_columns` gives. */
INLINE void add_products(StripSums *sums, KVType type, int rows, int strips, const Inputs *x,
                         size_t k, const char *const blocks[], size_t pair, bool second) {
    size_t offset = pair * 2 * STRIP * kv_type_size(type);
    vec columns[MAX_STRIPS * STRIP_VECS];
    UNROLLED_FOR (int j = 0; j < strips * STRIP_VECS; j++)
        columns[j] =
            load_columns(type, blocks[j / STRIP_VECS] + offset, j % STRIP_VECS * LANES, second);
    UNROLLED_FOR (int r = 0; r < rows; r++) {
        /* Volatile, or the compiler loads every row's first and runs out of registers. */
        vec input = (vec)(*(const volatile uint32_t *)&x->rows[r][k] + (uvec){0});
        UNROLLED_FOR (int j = 0; j < strips * STRIP_VECS; j++)
            sums->v[r][j] = add_product(type, input, columns[j], sums->v[r][j]);
    }
}

/* sums[r][c] += x[r][k] * blocks[k][c], for each k in order. Callers pass `type`, `rows` and
 * `strips` as constants, so the sums stay in registers. */
INLINE void multiply_kv(StripSums *sums, KVType type, int rows, int strips, const Inputs *x,
                        const char *const blocks[]) {
    ROLLED_FOR (size_t pair = 0; pair < STRIP / 2; pair++) {
        if (multiplies_integers(type)) {
            add_products(sums, type, rows, strips, x, pair, blocks, pair, false);
        } else {
            add_products(sums, type, rows, strips, x, 2 * pair, blocks, pair, false);
            add_products(sums, type, rows, strips, x, 2 * pair + 1, blocks, pair, true);
        }
    }
}
