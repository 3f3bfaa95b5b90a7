/* The inner loop of a matmul with float weights: a few rows times a few strips.
 *
 * Callers pass `rows`, `strips` and `type` as constants, so the loops over them unroll and the
 * sums stay in registers.
 */
#pragma once

typedef struct {
    vec v[TILE_ROWS][PANEL_VECS];
} Sums;

/* Where the weights of a tile lie. Inputs come in pairs, and pairs in groups of GROUP inputs. */
typedef struct {
    const char *at[PANEL / STRIP]; /* each strip's first pair */
    size_t pair_stride;
    /* The loop also prefetches what lies `ahead` bytes past each pair, and adds `ahead_step` to
     * that distance with each group. */
    ptrdiff_t ahead, ahead_step;
} Strips;

INLINE size_t pair_bytes(Type type) { return 2 * STRIP * type_size(type); }

/* With few rows the whole panel fits in registers, and hides the latency of each sum. */
INLINE int tile_strips(int rows) { return rows * 2 <= TILE_ROWS * TILE_STRIPS ? 2 : 1; }

/* Calls `function(n, ...)` with a constant n equal to `rows`. */
#define WITH_CONSTANT_ROWS(rows, function, ...)                                                    \
    do {                                                                                           \
        UNROLLED_FOR (int n = 1; n <= TILE_ROWS; n++)                                              \
            if (n == (rows)) function(n, __VA_ARGS__);                                             \
    } while (0)

INLINE void clear(Sums *sums, int rows, int strips) {
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int j = 0; j < strips * STRIP_VECS; j++) sums->v[r][j] = splat(0);
}

/* LANES weights from `column` on, for the first or the second input of a pair. */
INLINE vec weights_at(Type type, const char *pair, int column, int second) {
    if (type == F32) return load(pair + (second * STRIP + column) * 4);
    if (type == F16) return load_f16(pair + (second * STRIP + column) * 2);
    /* Volatile, or the compiler keeps the words for the second input and runs out of registers. */
    uvec words = *(const volatile unaligned_uvec *)(pair + column * 4);
    return (vec)(second ? words & 0xffff0000 : words << 16);
}

INLINE void add_input(Sums *sums, int rows, int strips, Type type, const float *const x[], size_t k,
                      const Strips *w, size_t offset, int second) {
    vec weights[PANEL_VECS];
    UNROLLED_FOR (int j = 0; j < strips * STRIP_VECS; j++)
        weights[j] =
            weights_at(type, w->at[j / STRIP_VECS] + offset, j % STRIP_VECS * LANES, second);
    UNROLLED_FOR (int r = 0; r < rows; r++) {
        vec value = splat(x[r][k + second]);
        UNROLLED_FOR (int j = 0; j < strips * STRIP_VECS; j++)
            sums->v[r][j] = multiply_add(value, weights[j], sums->v[r][j]);
    }
}

INLINE void add_pair(Sums *sums, int rows, int strips, Type type, const float *const x[], size_t k,
                     const Strips *w, size_t offset) {
#if NARROWS
    if (type == BF16) {
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int s = 0; s < strips; s++)
                sums->v[r][s] = dot_bf16((const half *)x[r] + k, w->at[s] + offset, sums->v[r][s]);
        return;
    }
#endif
    add_input(sums, rows, strips, type, x, k, w, offset, 0);
    add_input(sums, rows, strips, type, x, k, w, offset, 1);
}

/* sums[r][c] += x[r][k] * w[k][c], for each k below `depth` in order. */
INLINE void accumulate(Sums *sums, int rows, int strips, Type type, const float *const x[],
                       Strips w, size_t depth) {
    for (size_t k = 0; k < depth; k += GROUP) {
        UNROLLED_FOR (size_t pair = 0; pair < GROUP / 2; pair++) {
            size_t offset = pair * w.pair_stride;
            UNROLLED_FOR (int s = 0; s < strips; s++)
                UNROLLED_FOR (size_t line = 0; line < pair_bytes(type); line += 64)
                    __builtin_prefetch(w.at[s] + w.ahead + offset + line);
            add_pair(sums, rows, strips, type, x, k + 2 * pair, &w, offset);
        }
        UNROLLED_FOR (int s = 0; s < strips; s++) w.at[s] += pair_bytes(type);
        w.ahead += w.ahead_step;
    }
}
