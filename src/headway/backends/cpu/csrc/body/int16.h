/* Products in int16: the rounding of their inputs and weights, and their inner loop. matrix.h
 * defines the scales and the layouts. A slice's sum is exact, so its order is free. */
#pragma once

#include "winograd.h"

/* ---- Rounding ---- */

/* Winograd's product adds an input to a weight, and that must fit in 16 bits. */
enum {
    I16_MAX_WEIGHT = BUILDS_WINOGRAD ? 1 << 13 : INT16_MAX - 1,
    I16_MAX_INPUT = INT16_MAX - (BUILDS_WINOGRAD ? I16_MAX_WEIGHT : 1),
};

/* An encoder's row has one scale and one sum for all its slices, since users store its outputs and
 * their bits must not change. */
INLINE bool has_one_scale(const Matrix *w) { return !w->i16_terms; }

INLINE float row_factor(const float *x, int inputs) {
    vec squares = splat(0);
    for (int c = 0; c < inputs; c += LANES)
        squares = multiply_add(load(x + c), load(x + c), squares);
    return I16_LENGTH * (1.0f / sqrtf(lane_sum(squares) + 1e-30f));
}

/* What a slice of a row is multiplied by before it is rounded. */
INLINE float slice_factor(const float *x, int depth) {
    vec squares = splat(0), tops = splat(0);
    for (int c = 0; c < depth; c += LANES) {
        vec v = load(x + c);
        squares = multiply_add(v, v, squares);
        tops = larger(tops, magnitude(v));
    }
    float factor = I16_INPUTS_LENGTH / sqrtf(tree_sum(squares) + 1e-30f), top = tree_max(tops);
    return top * factor > I16_MAX_INPUT ? I16_MAX_INPUT / top : factor;
}

/* Minus the sum of x0 x1 over each two pairs of a slice. It pads the slice with zeros. */
INLINE uint32_t slice_term(half *slice, int depth) {
    typedef uint64_t quads __attribute__((vector_size(sizeof(vec))));
    store_i16(slice + depth, splat(0));
    vec terms = splat(0); /* in the even lanes */
    for (int c = 0; c < depth; c += 2 * LANES)
        terms = dot_i16(load(slice + c), (vec)((quads)load(slice + c) >> 32), terms);
    uint32_t term = 0;
    UNROLLED_FOR (int i = 0; i < LANES; i += 2) term -= ((uvec)terms)[i];
    return term;
}

static void round_row(Rows out, int row, const float *x, const Matrix *w) {
    float factor = has_one_scale(w) ? row_factor(x, w->inputs) : 0;
    for (int first = 0; first < w->inputs; first += SLICE) {
        float *slice = row_at(out, row) + first / SLICE * out.slice_stride;
        int depth = min(SLICE, w->inputs - first);
        if (!has_one_scale(w)) factor = slice_factor(x + first, depth);
        for (int c = 0; c < depth; c += LANES)
            store_i16((half *)slice + c, load(x + first + c) * factor);
        uint32_t term = uses_winograd(w) ? slice_term((half *)slice, depth) : 0;
        memcpy(slice + SLICE_TERM, &term, sizeof term);
        slice[SLICE_SCALE] = 1.0f / factor; /* integers cannot hold NaN, so this passes it on */
    }
}

INLINE size_t slice_bytes(void) { return SLICE / GROUP * pair_bytes(I16); } /* in one plane */

/* The least power of two that brings each of LANES outputs within the limits of rounded weights.
 * `pairs` is their place in the first of a strip's planes. */
INLINE vec rounded_scales(const char *pairs, size_t run, size_t plane) {
    vec tops = splat(0), longest = splat(0), flaws = splat(0);
    for (size_t first = 0; first < run; first += slice_bytes()) {
        vec squares[GROUP / 2] = {0}, sum = splat(0);
        for (size_t at = first; at < run && at < first + slice_bytes(); at += pair_bytes(BF16))
            UNROLLED_FOR (size_t pair = 0; pair < GROUP / 2; pair++) {
                vec a = weights_at(BF16, pairs + pair * plane + at, 0, false);
                vec b = weights_at(BF16, pairs + pair * plane + at, 0, true);
                squares[pair] = multiply_add(a, a, multiply_add(b, b, squares[pair]));
                tops = larger(tops, larger(magnitude(a), magnitude(b)));
            }
        for (int pair = 0; pair < GROUP / 2; pair++) sum += squares[pair];
        longest = larger(longest, sum);
        flaws += sum - sum; /* NaN, if a weight is not finite */
    }
    for (int i = 0; i < LANES; i++) longest[i] = sqrtf(longest[i]);
    vec least = larger(tops / (float)I16_MAX_WEIGHT, longest / (float)I16_WEIGHTS_LENGTH);
    least = larger(least, splat(0x1p-60f)); /* the squares of smaller weights vanish */
    return (vec)(((uvec)least + 0x007fffff) & 0x7f800000) + flaws;
}

INLINE vec round_pairs(char *pairs, vec factors) {
    const vec rounder = splat(0x1.8p23f); /* adding it leaves the nearest integer in the low bits */
    uvec first = (uvec)multiply_add(weights_at(BF16, pairs, 0, 0), factors, rounder);
    uvec second = (uvec)multiply_add(weights_at(BF16, pairs, 0, 1), factors, rounder);
    vec words = (vec)((first & 0xffff) | second << 16);
    store(pairs, words);
    return words;
}

static void round_weights(const void *argument, int panel, int thread) {
    const RoundJob *job = argument;
    size_t run = (size_t)job->inputs / GROUP * pair_bytes(BF16), plane = (size_t)job->panels * run;
    for (int column = 0; column < PANEL; column += LANES) {
        char *pairs = job->data + column / STRIP * (GROUP / 2) * plane + panel * run +
                      column % STRIP * sizeof(uint32_t);
        vec scales = rounded_scales(pairs, run, plane), factors = 1.0f / scales;
        store(job->scales + panel * PANEL + column, scales);
        uint32_t *to = job->terms + panel * ceil_div(job->inputs, SLICE) * PANEL + column;
        for (size_t first = 0; first < run; first += slice_bytes(), to += PANEL) {
            vec terms = splat(0);
            for (size_t at = first; at < run && at < first + slice_bytes(); at += pair_bytes(BF16))
                UNROLLED_FOR (size_t pair = 0; pair < GROUP / 2; pair += 2)
                    terms = dot_i16(round_pairs(pairs + pair * plane + at, factors),
                                    round_pairs(pairs + (pair + 1) * plane + at, factors), terms);
            if (BUILDS_WINOGRAD) store(to, (vec)(0 - (uvec)terms));
        }
    }
}

/* ---- The inner loop ---- */

/* Five rows of eight take Winograd's product. That leaves about as many additions as
 * multiplications, and spreads them evenly. */
INLINE bool is_winograd_row(int row) { return 0xda >> row & 1; }

INLINE vec splat_pair(const float *x, int row, int pair) {
    uint32_t inputs;
    memcpy(&inputs, x + row * SLICE_STRIDE + pair, sizeof inputs);
    return (vec)(inputs + (uvec){0});
}

INLINE void load_pair_weights(vec weights[], int strips, const Strips *w, int pair) {
    UNROLLED_FOR (int j = 0; j < strips * STRIP_VECS; j++)
        weights[j] =
            load(w->at[j / STRIP_VECS] + pair * w->pair_stride + j % STRIP_VECS * sizeof(vec));
}

/* Adds one pair of the group that starts at `x`. */
INLINE void add_i16_pair(Sums *sums, int rows, int strips, const float *x, const Strips *w,
                         int pair) {
    vec weights[PANEL_VECS];
    load_pair_weights(weights, strips, w, pair);
    UNROLLED_FOR (int r = 0; r < rows; r++) {
        vec inputs = splat_pair(x, r, pair);
        UNROLLED_FOR (int j = 0; j < strips * STRIP_VECS; j++)
            sums->v[r][j] = dot_i16(inputs, weights[j], sums->v[r][j]);
    }
}

INLINE vec add_halves(vec a, vec b) {
    typedef uint16_t halves __attribute__((vector_size(sizeof(vec))));
    return (vec)((halves)a + (halves)b);
}

/* Adds that pair and the next. */
INLINE void add_winograd_pairs(Sums *sums, int rows, int strips, const float *x, const Strips *w,
                               int pair) {
    vec w0[PANEL_VECS], w1[PANEL_VECS];
    load_pair_weights(w0, strips, w, pair);
    load_pair_weights(w1, strips, w, pair + 1);
    UNROLLED_FOR (int r = 0; r < rows; r++) {
        vec x0 = splat_pair(x, r, pair), x1 = splat_pair(x, r, pair + 1);
        UNROLLED_FOR (int j = 0; j < strips * STRIP_VECS; j++)
            sums->v[r][j] =
                is_winograd_row(r)
                    ? dot_i16(add_halves(x0, w1[j]), add_halves(x1, w0[j]), sums->v[r][j])
                    : dot_i16(x1, w1[j], dot_i16(x0, w0[j], sums->v[r][j]));
    }
}

/* Adds the group that starts at `x`, and moves `w` on to the next. */
INLINE void add_i16_group(Sums *sums, int rows, int strips, bool winograd, bool fetches_all,
                          const float *x, Strips *w) {
    if (!fetches_all) __builtin_prefetch(w->at[0] + w->ahead);
    UNROLLED_FOR (int pair = 0; pair < GROUP / 2; pair++) {
        UNROLLED_FOR (int s = 0; s < strips; s++)
            if (fetches_all) __builtin_prefetch(w->at[s] + w->ahead + pair * w->pair_stride);
        if (!winograd) add_i16_pair(sums, rows, strips, x, w, pair);
        else if (pair % 2 == 0) add_winograd_pairs(sums, rows, strips, x, w, pair);
    }
    UNROLLED_FOR (int s = 0; s < strips; s++) w->at[s] += pair_bytes(I16);
    w->ahead += w->ahead_step;
}

/* A few rows, and the weights that they meet in one slice of the inputs, or in all. */
typedef struct {
    const float *x; /* rows of SLICE_STRIDE */
    size_t slice_stride;
    Strips w;
    const uint32_t *terms; /* of the weights */
    int depth;
    bool fetches_all; /* whether the tile prefetches from every plane, or from one */
} SliceTile;

/* Starts a slice's sums from what its products will add too much. */
INLINE void start_sums(Sums *sums, int rows, int strips, bool winograd, const float *x,
                       const uint32_t *terms, size_t column) {
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int j = 0; j < strips * STRIP_VECS; j++)
            sums->v[r][j] = winograd && is_winograd_row(r)
                                ? (vec)((uvec)load(terms + column + j * LANES) +
                                        (uvec)splat_pair(x, r, SLICE_TERM))
                                : splat(0);
}

/* A lone tile reads each weight once, so it need not stop between slices. AVX2's taller tiles do
 * stop, since they have no register to spare for that loop. */
INLINE bool takes_all_slices(int rows) { return LANES > 8 || 2 * rows <= TILE_ROWS; }

/* Adds a slice's sums to `out`: as they are if a row has one scale, and otherwise as floats. */
INLINE void add_sums(float out[][PANEL], int column, const Sums *sums, int rows, int strips,
                     bool one_scale, const float *x) {
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int j = 0; j < strips * STRIP_VECS; j++) {
            float *to = &out[r][column + j * LANES];
            vec sum = sums->v[r][j], scale = (vec)splat_pair(x, r, SLICE_SCALE);
            store(to, one_scale ? (vec)((uvec)load(to) + (uvec)sum)
                                : multiply_add(to_floats((uvec)sum), scale, load(to)));
        }
}

INLINE void add_slice_tile(int rows, bool winograd, bool one_scale, bool fetches_all,
                           float out[][PANEL], const SliceTile *tile) {
    const int strips = tile_strips(rows);
    for (int first = 0; first < PANEL / STRIP; first += strips) {
        Strips w = tile->w;
        w.at[0] = tile->w.at[first];
        int slices = fetches_all && takes_all_slices(rows) ? ceil_div(tile->depth, SLICE) : 1;
        for (int slice = 0; slice < slices; slice++) {
            const float *x = tile->x + slice * tile->slice_stride;
            size_t k = 0, depth = (size_t)min(SLICE, tile->depth - slice * SLICE);
            Sums sums;
            start_sums(&sums, rows, strips, winograd, x, tile->terms,
                       (size_t)slice * PANEL + first * STRIP);
            /* A loop that always runs, or the compiler keeps some of AVX2's sums in memory. */
            do add_i16_group(&sums, rows, strips, winograd, fetches_all, x + k / 2, &w);
            while ((k += GROUP) < depth);
            add_sums(out, first * STRIP, &sums, rows, strips, one_scale, x);
        }
    }
}

/* Out of line, so that nothing else competes with the inner loops for registers. */
__attribute__((noinline)) static void add_slice(float out[][PANEL], const Matrix *w, int rows,
                                                const SliceTile *tile) {
    UNROLLED_FOR (int all = 0; all < 2; all++) {
        if (all != tile->fetches_all) continue;
        if (has_one_scale(w)) WITH_CONSTANT_ROWS(rows, add_slice_tile, false, true, all, out, tile);
        else if (uses_winograd(w))
            WITH_CONSTANT_ROWS(rows, add_slice_tile, true, false, all, out, tile);
        else WITH_CONSTANT_ROWS(rows, add_slice_tile, false, false, all, out, tile);
    }
}

INLINE bool is_gathered(const Matmul *job, int rows) { return job->x_rows && rows > 1; }

/* The slice from input `k` on of a tile's rows. Rows that lie apart are copied into `gathered`. */
INLINE const float *slice_of_rows(const Matmul *job, int first, int rows, int k,
                                  float gathered[][SLICE_STRIDE]) {
    const float *slice = job->x.data + k / SLICE * job->x.slice_stride;
    if (!is_gathered(job, rows)) return slice + (size_t)x_row(job, first) * SLICE_STRIDE;
    for (int r = 0; r < rows; r++)
        UNROLLED_FOR (int c = 0; c < SLICE_STRIDE; c += LANES)
            store(&gathered[r][c], load(slice + (size_t)x_row(job, first + r) * SLICE_STRIDE + c));
    return gathered[0];
}
