/* The one inner loop, shared by the matrix product and attention: a few rows times a few strips.
 *
 * Callers pass `rows`, `strips` and `type` as constants, so the loops over them unroll and the
 * sums stay in registers.
 */
#pragma once

typedef struct {
    vec v[TILE_ROWS][PANEL_VECS];
} Sums;

/* Memory to pull towards the cache while the loop computes. */
typedef struct {
    const char *at;
    size_t stride; /* in bytes, for each cache line that the loop itself reads */
} Ahead;

/* Calls `function(n, ...)` with a constant n equal to `rows`. */
#define WITH_CONSTANT_ROWS(rows, function, ...)                  \
    do {                                                         \
        UNROLL for (int n = 1; n <= TILE_ROWS; n++)              \
            if (n == (rows)) function(n, __VA_ARGS__);           \
    } while (0)

INLINE void clear(Sums *sums, int rows, int strips) {
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int j = 0; j < strips * STRIP_VECS; j++) sums->v[r][j] = splat(0);
}

/* The j-th vector of weights for input k, where `odd` is the constant k % 2. */
INLINE vec weights_at(Type type, const char *const strip[], int j, size_t k, bool odd) {
    const char *base = strip[j / STRIP_VECS];
    size_t column = (size_t)(j % STRIP_VECS) * LANES;
    if (type == F32) return load(base + (k * STRIP + column) * 4);
    if (type == F16) return load_f16(base + (k * STRIP + column) * 2);
    uvec pairs = (uvec)load(base + ((k - odd) * STRIP / 2 + column) * 4);
    return (vec)(odd ? pairs & 0xffff0000 : pairs << 16);
}

INLINE void add_input(Sums *sums, int rows, int strips, Type type, const float *const x[],
                      const char *const strip[], size_t k, bool odd) {
    vec w[PANEL_VECS];
    UNROLL for (int j = 0; j < strips * STRIP_VECS; j++) w[j] = weights_at(type, strip, j, k, odd);
    UNROLL for (int r = 0; r < rows; r++) {
        vec value = splat(x[r][k]);
        UNROLL for (int j = 0; j < strips * STRIP_VECS; j++)
            sums->v[r][j] = multiply_add(value, w[j], sums->v[r][j]);
    }
}

INLINE void add_pair(Sums *sums, int rows, int strips, Type type, const float *const x[],
                     const char *const strip[], size_t k) {
#if NARROWS
    if (type == BF16) {
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int s = 0; s < strips; s++)
                sums->v[r][s] = dot_bf16(x[r] + k / 2, strip[s] + k * STRIP * 2, sums->v[r][s]);
        return;
    }
#endif
    add_input(sums, rows, strips, type, x, strip, k, false);
    /* Without this the compiler keeps the words of the first input for the second, and spills. */
    __asm__ volatile("" : "+r"(k));
    add_input(sums, rows, strips, type, x, strip, k + 1, true);
}

/* sums[r][c] += x[r][k] * strip[c / STRIP][k][c % STRIP], for each k below `depth` in order. */
INLINE void accumulate(Sums *sums, int rows, int strips, Type type, const float *const x[],
                       const char *const strip[], size_t depth, Ahead *ahead) {
    size_t k = 0;
    for (; k + 2 <= depth; k += 2) {
        if (ahead) {
            UNROLL for (size_t line = 0; line < strips * type_size(type) / 2; line++) {
                __builtin_prefetch(ahead->at, 0, 2);
                ahead->at += ahead->stride;
            }
        }
        add_pair(sums, rows, strips, type, x, strip, k);
    }
    if (type != BF16 && k < depth) add_input(sums, rows, strips, type, x, strip, k, false);
}
