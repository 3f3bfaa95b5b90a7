/* The matmul with Q4_K weights for several rows, by Winograd's inner product.
 *
 * A block's sum is the same integer as in quantised.h, and is scaled in the same way, so the
 * results have the same bits.
 */
#pragma once

#include "quantised.h"

enum { MIN_WINOGRAD_ROWS = 5 }; /* the fewest that repay the work on the weights */

#if defined(USES_WINOGRAD)
enum {
    /* Quad q is paired with quad q + HALF. The last of each half is multiplied plainly, which
     * keeps the multipliers and the adders equally busy. */
    HALF = QUADS / 2,
    PAIRS = HALF - 1,
    BLOCKS = SUPERBLOCK / BLOCK,
    WINOGRAD_TILE_ROWS = 6,
    ROWS_FOR_TILES = 25, /* so many or more always make tiles of that height or one row less */
};

/* The weights of a pair of quads, shifted so that either sum with an input fits a byte. */
typedef struct {
    uvec w0, w1;
} WinogradPair;

INLINE WinogradPair winograd_pair(uvec w0, uvec w1, Form form) {
    uint8_t centre = (uint8_t)centre_of(form);
    return (WinogradPair){(uvec)((bvec)w0 - centre), (uvec)((bvec)w1 + (uint8_t)(128 - centre))};
}

INLINE ivec dot_winograd(WinogradPair w, uvec x0, uvec x1, ivec sums) {
    return dot_quad((uvec)((bvec)x0 + (bvec)w.w1), (uvec)((bvec)x1 + (bvec)w.w0), sums);
}

/* ---- Inputs ---- */

INLINE const InputBlock *block_at(const char *row, size_t b) {
    return (const InputBlock *)(row + b * input_block_bytes(1));
}

/* After a row's `count` blocks comes a term for each. It cancels what the block adds to a Winograd
 * sum if the weights are zero. */
INLINE int32_t *block_terms(const char *row, size_t count) {
    return (int32_t *)block_at(row, count);
}

static void add_block_terms(char *row, const Matrix *w) {
    const uvec zeros = {0};
    const WinogradPair none = winograd_pair(zeros, zeros, ENCODINGS[w->encoding].form);
    const ivec start = -dot_winograd(none, zeros, zeros, (ivec){0});
    const int count = w->inputs / BLOCK;
    for (int b = 0; b < count; b++) {
        const char *x = (const char *)block_at(row, b); /* the last load ends among the terms */
        ivec sums = dot_winograd(none, (uvec)load(x), (uvec)load(x + BLOCK / 2), start);
        int32_t term = 0;
        UNROLLED_FOR (int q = 0; q < PAIRS; q++) term -= sums[sizeof(InputBlock) / 4 + q];
        block_terms(row, count)[b] = term;
    }
}

/* ---- One block ---- */

/* The values of LANES outputs. */
typedef struct {
    WinogradPair pairs[PAIRS];
    uvec plain[2];
    ivec start; /* the bias, less what these weights add to the pairs' sum if the inputs are zero */
} WinogradValues;

INLINE void decode_winograd(WinogradValues out[restrict PANEL_VECS], WeightBlock w) {
    Values values[PANEL_VECS];
    decode_values(values, w);
    UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++) {
        ivec sums = {0};
        UNROLLED_FOR (int q = 0; q < PAIRS; q++) {
            WinogradPair pair =
                winograd_pair(values[j][q], values[j][q + HALF], ENCODINGS[w.encoding].form);
            sums = dot_winograd(pair, (uvec){0}, (uvec){0}, sums);
            out[j].pairs[q] = pair;
        }
        UNROLLED_FOR (int h = 0; h < 2; h++) out[j].plain[h] = values[j][h * HALF + PAIRS];
        out[j].start = bias_of(w.encoding) - sums;
    }
}

/* Compilers keep these statements in order, and so the instructions that lead up to them. The CPU
 * looks only so far ahead, so it is that order which mixes additions with multiplications. Clang
 * reloads everything after one, so what several rows share is loaded first. */
INLINE ivec in_order(ivec sums) {
    __asm__ volatile("" : "+v"(sums));
    return sums;
}

INLINE void add_paired_quads(ivec sums[][PANEL_VECS], int rows, const WinogradValues w[PANEL_VECS],
                             const InputBlock *const x[], int q) {
    const WinogradPair pairs[] = {w[0].pairs[q], w[1].pairs[q]};
    UNROLLED_FOR (int r = 0; r < rows; r++) {
        uvec x0 = input_quad(x[r], 0, q), x1 = input_quad(x[r], 0, q + HALF);
        UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
            sums[r][j] = in_order(dot_winograd(pairs[j], x0, x1, sums[r][j]));
    }
}

INLINE void add_plain_quad(ivec sums[][PANEL_VECS], int rows, const WinogradValues w[PANEL_VECS],
                           const InputBlock *const x[], int half) {
    const uvec quads[] = {w[0].plain[half], w[1].plain[half]};
    UNROLLED_FOR (int r = 0; r < rows; r++) {
        uvec inputs = input_quad(x[r], 0, half * HALF + PAIRS);
        UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
            sums[r][j] = in_order(dot_quad(quads[j], inputs, sums[r][j]));
    }
}

/* Adds the products of block `b` of each row, which has `count`, with one block of a panel. */
INLINE void add_winograd_block(vec totals[][PANEL_VECS], int rows,
                               const WinogradValues w[PANEL_VECS], const Scales s[PANEL_VECS],
                               const char *const inputs[], size_t b, size_t count) {
    const InputBlock *x[WINOGRAD_TILE_ROWS];
    const ivec starts[] = {w[0].start, w[1].start};
    ivec sums[WINOGRAD_TILE_ROWS][PANEL_VECS];
    UNROLLED_FOR (int r = 0; r < rows; r++) {
        x[r] = block_at(inputs[r], b);
        int32_t term = block_terms(inputs[r], count)[b];
        UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++) sums[r][j] = in_order(starts[j] + term);
    }
    /* A tile alternates the two kinds. A lone row starts with those that wait for no addition. */
    if (rows > 1) add_paired_quads(sums, rows, w, x, 0);
    add_plain_quad(sums, rows, w, x, 0);
    if (rows > 1) add_paired_quads(sums, rows, w, x, 1);
    add_plain_quad(sums, rows, w, x, 1);
    UNROLLED_FOR (int q = rows > 1 ? 2 : 0; q < PAIRS; q++) add_paired_quads(sums, rows, w, x, q);
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++) {
            vec y = add_part((vec){0}, sums[r][j], 0, Q4_K, &s[j], x[r]);
            totals[r][j] = multiply_add(y, splat(x[r]->scale), totals[r][j]);
        }
}

/* ---- A few rows. As in quantised.h, a block stays in registers while each row passes it ---- */

INLINE void winograd_by_rows(vec out[restrict][PANEL_VECS], EncodedPanel w, const char *const x[],
                             int rows, int count) {
    const size_t stored_bytes = ENCODINGS[Q4_K].bytes * STRIP, bytes = stored_bytes / BLOCKS;
    size_t offset = 0;
    for (int first = 0; first < count; first += BLOCKS, offset += stored_bytes) {
        ROLLED_FOR (int b = 0; b < BLOCKS; b++) {
            prefetch_strips(w, offset + stored_bytes + WEIGHTS_AHEAD + b * bytes, bytes);
            WinogradValues values[PANEL_VECS];
            Scales scales[PANEL_VECS];
            decode_winograd(values, (WeightBlock){Q4_K, w, offset, b});
            decode_scales(&scales, (WeightBlock){Q4_K, w, offset, b}, 1);
            ROLLED_FOR (int r = 0; r < rows; r++) {
                __builtin_prefetch(block_at(x[r], first + b + INPUTS_AHEAD));
                add_winograd_block(out + r, 1, values, scales, x + r, first + b, count);
            }
        }
    }
}

/* ---- Many rows. A super-block stays in the L1 cache, and a tile's totals in registers ---- */

typedef struct {
    WinogradValues values[BLOCKS][PANEL_VECS];
    Scales scales[BLOCKS][PANEL_VECS];
} WinogradWeights;

/* With each block, fetches a line of each strip from `ahead`, which moves on by `pace` bytes. */
INLINE void add_winograd_tile(int rows, vec out[restrict][PANEL_VECS], const WinogradWeights *w,
                              const char *const x[], int first, int count, EncodedPanel *ahead,
                              int pace) {
    vec totals[WINOGRAD_TILE_ROWS][PANEL_VECS];
    const char *inputs[WINOGRAD_TILE_ROWS];
    UNROLLED_FOR (int r = 0; r < rows; r++) {
        inputs[r] = x[r];
        UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++) totals[r][j] = out[r][j];
    }
    ROLLED_FOR (size_t b = 0; b < BLOCKS; b++, ahead->first += pace) {
        prefetch_strips(*ahead, 0, 64);
        add_winograd_block(totals, rows, w->values[b], w->scales[b], inputs, first + b, count);
    }
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++) out[r][j] = totals[r][j];
}

/* Out of line, so that nothing else competes with the tiles for registers. */
__attribute__((noinline)) static void add_winograd_tiles(vec out[][PANEL_VECS],
                                                         const WinogradWeights *w,
                                                         const char *const x[], int rows, int first,
                                                         int count, EncodedPanel ahead, int pace) {
    int shorter = round_up(rows, WINOGRAD_TILE_ROWS) - rows, r = 0;
    ROLLED_FOR (int tile = 0; tile < shorter; tile++, r += WINOGRAD_TILE_ROWS - 1)
        add_winograd_tile(WINOGRAD_TILE_ROWS - 1, out + r, w, x + r, first, count, &ahead, pace);
    ROLLED_FOR (; r < rows; r += WINOGRAD_TILE_ROWS)
        add_winograd_tile(WINOGRAD_TILE_ROWS, out + r, w, x + r, first, count, &ahead, pace);
}

INLINE void winograd_by_tiles(vec out[restrict][PANEL_VECS], EncodedPanel w, const char *const x[],
                              int rows, int count) {
    const int stored_bytes = ENCODINGS[Q4_K].bytes * STRIP;
    const int pace = ceil_div(stored_bytes, BLOCKS * ceil_div(rows, WINOGRAD_TILE_ROWS));
    size_t offset = 0;
    for (int first = 0; first < count; first += BLOCKS, offset += stored_bytes) {
        WinogradWeights weights;
        decode_scales(weights.scales, (WeightBlock){Q4_K, w, offset}, BLOCKS);
        ROLLED_FOR (int b = 0; b < BLOCKS; b++)
            decode_winograd(weights.values[b], (WeightBlock){Q4_K, w, offset, b});
        EncodedPanel ahead = {w.first + offset + stored_bytes + WEIGHTS_AHEAD, w.plane_bytes};
        add_winograd_tiles(out, &weights, x, rows, first, count, ahead, pace);
    }
}

/* As multiply_quantised, for up to WINOGRAD_ROWS_PER_DECODE rows. */
__attribute__((noinline)) static void multiply_winograd(vec out[][PANEL_VECS], const Matrix *w,
                                                        int panel, const char *const x[],
                                                        int rows) {
    EncodedPanel weights = encoded_panel(w, panel);
    memset(out, 0, (size_t)rows * sizeof *out);
    if (rows < ROWS_FOR_TILES) winograd_by_rows(out, weights, x, rows, w->inputs / BLOCK);
    else winograd_by_tiles(out, weights, x, rows, w->inputs / BLOCK);
}

#else
INLINE void add_block_terms(char *row, const Matrix *w) {}
INLINE void multiply_winograd(vec out[][PANEL_VECS], const Matrix *w, int panel,
                              const char *const x[], int rows) {}
#endif
