/* A few queries' attention over one span: their scores, a softmax, and the weighted values.
 *
 * A position that a query may not see gets a weight of exactly zero, so its result is the same in
 * any tile. Pages wholly before a window are never read, so they may have been freed.
 *
 * On x86 both products with a cache of integers are in int16, which does twice the multiplications
 * of float32 in an instruction. Their sums are exact.
 */
#pragma once

#include "kv_cache.h"

/* The keys and values of one span under one KV head. Positions count from the span's start. */
typedef struct {
    KVCache cache;
    int head;
    const int32_t *pages;
    int first_page, last_page; /* those of `pages` that may be read */
} Span;

/* Up to TILE_ROWS queries in one span. */
typedef struct {
    int firsts[TILE_ROWS], lasts[TILE_ROWS]; /* the positions that each sees, which may be none */
    int first, last;                         /* those that any of them sees */
    const float *queries[TILE_ROWS];
    float *scores[TILE_ROWS];       /* indexed by position. Weights replace them. */
    float weight_scales[TILE_ROWS]; /* of weights in int16 */
    Partial *results[TILE_ROWS];
} Queries;

/* An index past the last page gives the last page. */
INLINE char *page_of(const Span *span, int index) {
    return page_at(span->cache, span->head, span->pages[min(index, span->last_page)]);
}

/* Fetches a span a few lines at a time, so that memory stays busy while another is computed. */
typedef struct {
    Span span;              /* its first_page is the next to start on */
    const char *next, *end; /* what is left of a page */
    ptrdiff_t step;         /* the bytes to fetch for each block of products, for each strip */
} Prefetcher;

INLINE void prefetch_more(Prefetcher *p, int strips) {
    const char *next = p->next;
    if (next >= p->end) {
        if (p->span.first_page > p->span.last_page) return;
        next = page_of(&p->span, p->span.first_page++);
        p->end = next + page_bytes(p->span.cache);
    }
    const char *stop = p->end - next < p->step * strips ? p->end : next + p->step * strips;
    for (; next < stop; next += 64) __builtin_prefetch(next, 0, 2);
    p->next = next;
}

/* ---- The inner loop ---- */

enum { MAX_STRIPS = 2 * TILE_STRIPS };

/* Integers if the type multiplies_integers. */
typedef struct {
    vec v[TILE_ROWS][MAX_STRIPS * STRIP_VECS];
} StripSums;

/* Few rows take more strips, which hides the latency of each sum. */
INLINE int strips_for(int rows) { return 2 * rows <= TILE_ROWS ? MAX_STRIPS : TILE_STRIPS; }

INLINE void clear_sums(StripSums *sums, int rows, int strips) {
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int j = 0; j < strips * STRIP_VECS; j++) sums->v[r][j] = splat(0);
}

INLINE vec sum_as_floats(KVType type, vec sum) {
    return multiplies_integers(type) ? __builtin_convertvector((ivec)sum, vec) : sum;
}

/* The int16 pairs of LANES columns, for the rows `k` and `k + 1` of a strip. */
INLINE ivec load_pairs(KVType type, const char *strip, int k, int column) {
    const char *from = strip + (k * STRIP + 2 * column) * kv_type_size(type);
    return type == KV_I8 ? (ivec)load_i8_pairs(from) : (ivec)load(from);
}

INLINE vec load_floats(KVType type, const char *strip, int k, int column) {
    if (type == KV_F16) return load_f16((const half *)strip + k * STRIP + column);
    ivec pairs = load_pairs(type, strip, k / 2 * 2, column);
    return __builtin_convertvector((k % 2 ? pairs : (ivec)((uvec)pairs << 16)) >> 16, vec);
}

/* sums[r][c] += x[r][first + k] * strips[k][c], for each k below STRIP in order. Callers pass
 * `type`, `rows` and `strips` as constants, so the sums stay in registers. */
INLINE void multiply_block(StripSums *sums, KVType type, int rows, int strips,
                           const float *const x[], size_t first, const char *const blocks[]) {
    bool in_pairs = multiplies_integers(type);
    UNROLLED_FOR (int k = 0; k < STRIP; k += 1 + in_pairs) {
        vec w[MAX_STRIPS * STRIP_VECS];
        UNROLLED_FOR (int j = 0; j < strips * STRIP_VECS; j++) {
            const char *block = blocks[j / STRIP_VECS];
            int column = j % STRIP_VECS * LANES;
            w[j] = in_pairs ? (vec)load_pairs(type, block, k, column)
                            : load_floats(type, block, k, column);
        }
        UNROLLED_FOR (int r = 0; r < rows; r++) {
            uint32_t bits; /* of a float, or of a pair of int16 */
            memcpy(&bits, (const char *)x[r] + (first + k) * (in_pairs ? 2 : 4), sizeof bits);
            vec input = (vec)(bits + (uvec){0});
            UNROLLED_FOR (int j = 0; j < strips * STRIP_VECS; j++)
#if ATTENDS_IN_I16
                if (in_pairs) sums->v[r][j] = dot_i16(input, w[j], sums->v[r][j]);
                else
#endif
                    sums->v[r][j] = multiply_add(input, w[j], sums->v[r][j]);
        }
    }
}

/* ---- The three steps ---- */

/* Scores the columns from `first` up to `end`, and adds to the scores of those before. */
INLINE void score_columns(int rows, KVType type, const Queries *tile, const Span *span, int first,
                          int end, bool are_values, Prefetcher *prefetcher) {
    const int strips = strips_for(rows);
    const float *queries[TILE_ROWS];
    UNROLLED_FOR (int r = 0; r < rows; r++) queries[r] = tile->queries[r];
    for (int p = tile->first / STRIP; p <= tile->last / STRIP; p += strips) {
        char *pages[MAX_STRIPS];
        UNROLLED_FOR (int s = 0; s < strips; s++) pages[s] = page_of(span, p + s);
        StripSums sums;
        clear_sums(&sums, rows, strips);
        size_t d = (size_t)first;
        do {
            const char *blocks[MAX_STRIPS];
            UNROLLED_FOR (int s = 0; s < strips; s++)
                blocks[s] = pages[s] + d * STRIP * kv_type_size(type);
            prefetch_more(prefetcher, strips);
            multiply_block(&sums, type, rows, strips, queries, d, blocks);
        } while ((d += STRIP) < (size_t)end);
        UNROLLED_FOR (int j = 0; j < strips * STRIP_VECS; j++) {
            const KVScales *scales = scales_of(span->cache, pages[j / STRIP_VECS]);
            vec scale = splat(1);
            if (type != KV_F16) scale = load_scales(scales + j % STRIP_VECS * LANES, are_values);
            UNROLLED_FOR (int r = 0; r < rows; r++)
                sums.v[r][j] = sum_as_floats(type, sums.v[r][j]) * scale;
        }
        UNROLLED_FOR (int r = 0; r < rows; r++) {
            float *scores = tile->scores[r] + p * STRIP;
            if (type != KV_F16 && first)
                UNROLLED_FOR (int j = 0; j < strips * STRIP_VECS; j++)
                    sums.v[r][j] += load(scores + j * LANES);
            UNROLLED_FOR (int j = 0; j < strips * STRIP_VECS; j++)
                store(scores + j * LANES, sums.v[r][j]);
        }
    }
}

/* Out of line, so that nothing else competes with the inner loops for registers. */
__attribute__((noinline)) static void score(int rows, const Queries *tile, const Span *span,
                                            const Attention *a, Prefetcher *prefetcher) {
    int shared = a->head_dim + a->value_dim - a->cache.token_size; /* have the value's scale */
    for (int first = 0, end; first < a->head_dim; first = end) {
        end = first < shared ? shared : a->head_dim;
        UNROLLED_FOR (KVType type = 0; type < KV_TYPES; type++)
            if (type == a->cache.type)
                WITH_CONSTANT_ROWS(rows, score_columns, type, tile, span, first, end,
                                   first < shared, prefetcher);
    }
}

/* Hides the positions that query `r` does not see, and returns its largest score. */
INLINE float mask_scores(const Queries *tile, int r, int begin, int end) {
    float *scores = tile->scores[r];
    for (int i = begin; i < min(tile->firsts[r], end); i++) scores[i] = -INFINITY;
    for (int i = max(tile->lasts[r] + 1, begin); i < end; i++) scores[i] = -INFINITY;
    vec tops = splat(-INFINITY);
    for (int i = begin; i < end; i += LANES) tops = larger(tops, load(scores + i));
    return tree_max(tops);
}

/* Turns scores into weights, and returns their sums by lane. */
INLINE vec weigh_f16(float *scores, int begin, int end, float top, float scale) {
    vec total = splat(0);
    for (int i = begin; i < end; i += LANES) {
        vec weights = exponential((load(scores + i) - top) * scale);
        store(scores + i, weights);
        total += weights;
    }
    return total;
}

/* 2^(x * factor) within 3e-6 of the true value, for a product from -64 to 0. */
INLINE vec power_of_two(vec x, vec factor) {
    const vec rounder = splat(0x1.8p23f + 127); /* leaves the exponent's field in the low bits */
    vec shifted = multiply_add(x, factor, rounder);
    vec r = multiply_add(x, factor, rounder - shifted);
    vec series = multiply_add(r, splat(9.58285e-3f), splat(5.590642e-2f));
    series = multiply_add(series, r, splat(0.24024099f));
    series = multiply_add(series, r, splat(0.69312419f));
    series = multiply_add(series, r, splat(1.0f));
    return series * (vec)((uvec)shifted << 23);
}

/* As weigh_f16, but each weight that it leaves includes its value's scale, and `stored` gets the
 * sums of those. A scale that the query does not see may be NaN. */
INLINE vec weigh_integers(float *scores, int begin, int end, float top, float scale,
                          const float *value_scales, vec *stored) {
    vec total = splat(0), sum = splat(0);
    vec factor = splat(scale * 1.44269504f), least = splat(-40.0f / scale);
    for (int i = begin; i < end; i += LANES) {
        vec x = load(scores + i) - top, weights = power_of_two(x, factor);
        ivec counts = ~(x <= least);
        total += keep(counts, weights);
        weights = keep(counts, weights * load(value_scales + i));
        store(scores + i, weights);
        sum += weights;
    }
    *stored = sum;
    return total;
}

/* Each step is done for all queries before the next, so that their chains of latency overlap. */
static void softmax(int rows, Queries *tile, const Span *span, const Attention *a) {
    int begin = tile->first / STRIP * STRIP, end = round_up(tile->last + 1, STRIP);
    KVType type = a->cache.type;
    float tops[TILE_ROWS], value_scales[SPAN];
    for (int r = 0; r < rows; r++) tops[r] = mask_scores(tile, r, begin, end);
    for (int i = begin; i < end && type != KV_F16; i += LANES)
        store(value_scales + i,
              load_scales(scales_of(span->cache, page_of(span, i / STRIP)) + i % STRIP, true));
    vec totals[TILE_ROWS], stored[TILE_ROWS];
    for (int r = 0; r < rows; r++) {
        float *scores = tile->scores[r];
        float scale = a->scale * query_scale(tile->queries[r], a->head_dim, type);
        tile->results[r]->top = tops[r] * scale;
        totals[r] = type == KV_F16 ? weigh_f16(scores, begin, end, tops[r], scale)
                                   : weigh_integers(scores, begin, end, tops[r], scale,
                                                    value_scales, &stored[r]);
    }
    for (int r = 0; r < rows; r++) {
        float total = type == KV_F16 ? lane_sum(totals[r]) : tree_sum(totals[r]);
        tile->results[r]->total = tile->firsts[r] <= tile->lasts[r] ? total : 0;
    }
    if (!multiplies_integers(type)) return;
    /* Weights that add up to INT16_MAX keep any sum of int16 values within 32 bits. */
    for (int r = 0; r < rows; r++) tile->weight_scales[r] = tree_sum(stored[r]) / INT16_MAX;
    for (int r = 0; r < rows; r++) {
        float *weights = tile->scores[r], factor = 1.0f / tile->weight_scales[r];
        for (int i = begin; i < end; i += LANES)
            store_integers(KV_I16, (half *)weights + i, load(weights + i), factor);
    }
}

/* May write up to MAX_STRIPS - 1 strips past value_dim. */
INLINE void sum_columns(int rows, KVType type, const Queries *tile, const Span *span,
                        const Attention *a, Prefetcher *prefetcher) {
    const int strips = strips_for(rows);
    const float *weights[TILE_ROWS];
    UNROLLED_FOR (int r = 0; r < rows; r++) weights[r] = tile->scores[r];
    for (int d = 0; d < a->value_dim; d += strips * STRIP) {
        StripSums sums;
        clear_sums(&sums, rows, strips);
        int p = tile->first / STRIP;
        do {
            const char *page = page_of(span, p), *blocks[MAX_STRIPS];
            UNROLLED_FOR (int s = 0; s < strips; s++) {
                int column = a->head_dim + min(d + s * STRIP, a->value_dim - STRIP);
                blocks[s] = page + column * STRIP * kv_type_size(type);
            }
            prefetch_more(prefetcher, strips);
            multiply_block(&sums, type, rows, strips, weights, (size_t)p * STRIP, blocks);
        } while (++p <= tile->last / STRIP);
        UNROLLED_FOR (int r = 0; r < rows; r++) {
            float *values = tile->results[r]->values + d;
            float scale = multiplies_integers(type) ? tile->weight_scales[r] : 1;
            UNROLLED_FOR (int j = 0; j < strips * STRIP_VECS; j++)
                store(values + j * LANES, sum_as_floats(type, sums.v[r][j]) * scale);
        }
    }
}

__attribute__((noinline)) static void sum_values(int rows, const Queries *tile, const Span *span,
                                                 const Attention *a, Prefetcher *prefetcher) {
    UNROLLED_FOR (KVType type = 0; type < KV_TYPES; type++)
        if (type == a->cache.type)
            WITH_CONSTANT_ROWS(rows, sum_columns, type, tile, span, a, prefetcher);
}
