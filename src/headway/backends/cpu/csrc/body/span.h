/* A few queries' attention over one span: their scores, a softmax, and the weighted values.
 *
 * A position that a query may not see gets a weight of exactly zero, so its result is the same in
 * any tile. Pages wholly before a window are never read, so they may have been freed.
 */
#pragma once

#include "kv_products.h"
#include "tile.h"
#include "x86.h"

/* The keys and values of one span under one KV head. Positions count from the span's start. */
typedef struct {
    char *data; /* the head's page 0 */
    size_t page_bytes;
    const int32_t *pages;
    int first_page, last_page; /* those of `pages` that may be read */
} Span;

/* What the inner loop takes at once: up to TILE_ROWS of a QueryTile's queries, in one span. */
typedef struct {
    int firsts[TILE_ROWS], lasts[TILE_ROWS]; /* the positions that each sees, which may be none */
    int first_page, last_page;               /* those in which any of them sees one */
    const Inputs *queries;                   /* (head_dim / STRIP,) */
    const float *scales;                     /* (rows,) of each query's scores */
    Inputs *scores;                          /* one for each page. Weights replace them. */
    float weight_scales[TILE_ROWS];          /* of each query's weights, if they are int16 */
    Partial *results[TILE_ROWS];
} Queries;

/* An index past the last page gives the last page. */
INLINE char *page_of(const Span *span, int index) {
    return span->data + (size_t)span->pages[min(index, span->last_page)] * span->page_bytes;
}

INLINE KVScales *page_scales(const Span *span, int index) {
    return (KVScales *)(page_of(span, index) + span->page_bytes) - STRIP;
}

/* Fetches a span a few lines at a time, so that memory stays busy while another is computed. */
typedef struct {
    Span span;              /* its first_page is the next to start on */
    const char *next, *end; /* what is left of a page */
    ptrdiff_t step;         /* the bytes to fetch for each block that is multiplied */
} Prefetcher;

INLINE void prefetch_more(Prefetcher *p, int blocks) {
    const char *next = p->next;
    if (next >= p->end) {
        if (p->span.first_page > p->span.last_page) return;
        next = page_of(&p->span, p->span.first_page++);
        p->end = next + p->span.page_bytes;
    }
    const char *stop = p->end - next < p->step * blocks ? p->end : next + p->step * blocks;
    for (; next < stop; next += 64) __builtin_prefetch(next);
    p->next = next;
}

/* Scores the keys' blocks from `first` up to `end`, and adds to the scores of those before. */
INLINE void score_keys(int rows, KVType type, const Queries *tile, const Span *span, int first,
                       int end, bool has_value_scale, Prefetcher *prefetcher) {
    const int strips = strips_for(rows);
    for (int p = tile->first_page; p <= tile->last_page; p += strips) {
        const char *blocks[MAX_STRIPS];
        UNROLLED_FOR (int s = 0; s < strips; s++)
            blocks[s] = page_of(span, p + s) + first * block_bytes(type);
        StripSums sums;
        clear_sums(&sums, rows, strips);
        const Inputs *queries = tile->queries + first;
        do {
            prefetch_more(prefetcher, strips);
            multiply_kv(&sums, type, rows, strips, queries, blocks);
            UNROLLED_FOR (int s = 0; s < strips; s++) blocks[s] += block_bytes(type);
        } while (++queries < tile->queries + end);
        Inputs *scores = tile->scores + p;
        UNROLLED_FOR (int j = 0; j < strips * STRIP_VECS; j++) {
            int s = j / STRIP_VECS, column = j % STRIP_VECS * LANES;
            vec scale = splat(1);
            if (type != KV_F16)
                scale = load_scales(page_scales(span, p + s) + column, has_value_scale);
            UNROLLED_FOR (int r = 0; r < rows; r++)
                sums.v[r][j] = sum_as_floats(type, sums.v[r][j]) * scale;
            if (type != KV_F16 && first)
                UNROLLED_FOR (int r = 0; r < rows; r++)
                    sums.v[r][j] += load(scores[s].rows[r] + column);
            UNROLLED_FOR (int r = 0; r < rows; r++) store(scores[s].rows[r] + column, sums.v[r][j]);
        }
    }
}

/* Out of line, so that nothing else competes with the inner loops for registers. */
__attribute__((noinline)) static void score(int rows, const Queries *tile, const Span *span,
                                            const Attention *a, Prefetcher *prefetcher) {
    /* The blocks that a key shares with its value have the value's scale. */
    int shared = (a->head_dim + a->value_dim - a->cache.token_size) / STRIP;
    for (int first = 0, end; first < a->head_dim / STRIP; first = end) {
        end = first < shared ? shared : a->head_dim / STRIP;
        UNROLLED_FOR (KVType type = 0; type < KV_TYPES; type++)
            if (type == a->cache.type)
                WITH_CONSTANT_ROWS(rows, score_keys, type, tile, span, first, end, first < shared,
                                   prefetcher);
    }
}

/* Runs the statement for each vector of positions in the pages that the tile sees. */
#define FOR_POSITIONS(tile, p, column)                                                             \
    for (int p = (tile)->first_page, last_page = (tile)->last_page; p <= last_page; p++)           \
        UNROLLED_FOR (int column = 0; column < STRIP; column += LANES)

/* Hides the positions that query `r` does not see, and returns its largest score. */
INLINE float mask_scores(const Queries *tile, int r) {
    Inputs *scores = tile->scores;
    int first = tile->firsts[r], last = tile->lasts[r];
    if (first > tile->first_page * STRIP || last + 1 < (tile->last_page + 1) * STRIP)
        FOR_POSITIONS (tile, p, c) {
            ivec positions = lane_indices() + (p * STRIP + c);
            vec kept = load(scores[p].rows[r] + c);
            kept = choose(positions < first, splat(-INFINITY), kept);
            store(scores[p].rows[r] + c, choose(positions > last, splat(-INFINITY), kept));
        }
    vec tops = splat(-INFINITY);
    FOR_POSITIONS (tile, p, c) tops = larger(tops, load(scores[p].rows[r] + c));
    return tree_max(tops);
}

static void weigh_f16(int rows, Queries *tile, const float tops[]) {
    Inputs *scores = tile->scores;
    vec totals[TILE_ROWS];
    for (int r = 0; r < rows; r++) {
        float top = tops[r], scale = tile->scales[r];
        vec total = splat(0);
        FOR_POSITIONS (tile, p, c) {
            vec weights = exponential((load(scores[p].rows[r] + c) - top) * scale);
            store(scores[p].rows[r] + c, weights);
            total += weights;
        }
        totals[r] = total;
    }
    for (int r = 0; r < rows; r++) tile->results[r]->total = lane_sum(totals[r]);
}

/* 2^x for x up to 0, with a relative error of 3e-6. Exactly 0 below -127. It has half the
 * multiplications of `exponential`. */
INLINE vec power_of_two(vec x) {
    const vec rounder = splat(0x1.8p23f + 127); /* leaves the exponent's field in the low bits */
    x = larger(splat(-127.0f), x);
    vec shifted = x + rounder, r = x - (shifted - rounder);
    vec series = multiply_add(r, splat(9.58285e-3f), splat(5.590642e-2f));
    series = multiply_add(series, r, splat(0.24024099f));
    series = multiply_add(series, r, splat(0.69312419f));
    series = multiply_add(series, r, splat(1.0f));
    return series * (vec)((uvec)shifted << 23);
}

/* The weights that it leaves include their values' scales. */
static void weigh_integers(int rows, Queries *tile, const float tops[], const Span *span) {
    Inputs *scores = tile->scores;
    float value_scales[SPAN / STRIP][STRIP];
    FOR_POSITIONS (tile, p, c) {
        /* A later or a stale slot may hold NaN, which a weight of zero would not cancel. */
        vec scales = load_scales(page_scales(span, p) + c, true);
        store(value_scales[p] + c, keep((uvec)scales < (uvec)splat(INFINITY), scales));
    }
    FloatMode mode = flush_denormals(); /* the smallest weights would be slow */
    vec totals[TILE_ROWS], sums[TILE_ROWS];
    for (int r = 0; r < rows; r++) {
        float top = tops[r], scale = tile->scales[r] * (float)M_LOG2E;
        vec total = splat(0), sum = splat(0);
        FOR_POSITIONS (tile, p, c) {
            vec weights = power_of_two((load(scores[p].rows[r] + c) - top) * scale);
            total += weights;
            weights *= load(value_scales[p] + c);
            sum += weights;
            store(scores[p].rows[r] + c, weights);
        }
        totals[r] = total, sums[r] = sum;
    }
    restore_float_mode(mode);
    for (int r = 0; r < rows; r++) tile->results[r]->total = tree_sum(totals[r]);
    if (!ATTENDS_IN_I16) return;
    /* Weights that add up to INT16_MAX keep any sum of int16 values within 32 bits. Equal weights
     * are then near 128, which is bfloat16's precision, and larger ones have more. */
    for (int r = 0; r < rows; r++) tile->weight_scales[r] = tree_sum(sums[r]) * (1.0f / INT16_MAX);
    for (int r = 0; r < rows; r++) {
        float factor = 1.0f / tile->weight_scales[r];
        FOR_POSITIONS (tile, p, c)
            store_integers(KV_I16, (half *)scores[p].rows[r] + c, load(scores[p].rows[r] + c),
                           factor);
    }
}

/* Turns scores into weights. Each step is done for all queries before the next, so that their
 * chains of maxima and of sums overlap. */
static void softmax(int rows, Queries *tile, const Span *span, KVType type) {
    float tops[TILE_ROWS];
    for (int r = 0; r < rows; r++) tops[r] = mask_scores(tile, r);
    if (type == KV_F16) weigh_f16(rows, tile, tops);
    else weigh_integers(rows, tile, tops, span);
    for (int r = 0; r < rows; r++) {
        tile->results[r]->top = tops[r] * tile->scales[r];
        if (tile->firsts[r] > tile->lasts[r]) tile->results[r]->total = 0;
    }
}

/* May write up to MAX_STRIPS - 1 strips past value_dim. */
INLINE void sum_strips(int rows, KVType type, const Queries *tile, const Span *span,
                       const Attention *a, Prefetcher *prefetcher) {
    const int strips = strips_for(rows), count = a->value_dim / STRIP;
    for (int first = 0; first < count; first += strips) {
        size_t offsets[MAX_STRIPS];
        UNROLLED_FOR (int s = 0; s < strips; s++)
            offsets[s] = (a->head_dim / STRIP + min(first + s, count - 1)) * block_bytes(type);
        StripSums sums;
        clear_sums(&sums, rows, strips);
        int p = tile->first_page;
        do {
            const char *blocks[MAX_STRIPS];
            UNROLLED_FOR (int s = 0; s < strips; s++) blocks[s] = page_of(span, p) + offsets[s];
            prefetch_more(prefetcher, strips);
            multiply_kv(&sums, type, rows, strips, tile->scores + p, blocks);
        } while (++p <= tile->last_page);
        UNROLLED_FOR (int r = 0; r < rows; r++) {
            float *values = tile->results[r]->values + first * STRIP;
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
            WITH_CONSTANT_ROWS(rows, sum_strips, type, tile, span, a, prefetcher);
}
