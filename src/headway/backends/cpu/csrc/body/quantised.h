/* The matmul with quantised weights, whose inputs are rounded to blocks of 8-bit values.
 *
 * Within a block, sums are exact integers. Each block's sum is then scaled and added to a float,
 * in the order of the blocks, whatever the number of rows.
 */
#pragma once

#include "decode.h"

enum {
    CHUNK = SUPERBLOCK / BLOCK, /* blocks that are decoded at a time, for several rows */
    DIGITS = DOTS_QUADS ? 0 : 2,
    WEIGHTS_AHEAD = 2048, /* bytes */
};

/* BLOCK inputs, quantised. A converted row is an array of these. */
typedef struct {
    float scale, sum;
    int32_t minus_sums[2];            /* of all the values, and of the first half */
    int8_t values[1 + DIGITS][BLOCK]; /* whole, and then in digits */
} InputBlock;

_Static_assert(sizeof(InputBlock) <= BLOCK * sizeof(float), "blocks must fit in rows");

/* Without DOTS_QUADS, products are first summed in 16 bits, and two products of full bytes could
 * overflow that. So for 8-bit weights, each input is split into a low and a high digit of base 16,
 * both from -8 to 8. A whole block's sum for one digit then fits. */
INLINE bool takes_digits(Form form) { return DIGITS && form.bits == 8; }

static void quantise_block(InputBlock *restrict out, const float *restrict x) {
    /* Magnitudes are ordered as their bits are, and NaN is above them all. */
    int32_t bits[BLOCK], top = 0;
    for (int i = 0; i < BLOCK; i++) {
        int32_t word;
        memcpy(&word, x + i, sizeof word);
        top = max(top, word & INT32_MAX);
    }
    float largest;
    memcpy(&largest, &top, sizeof largest);
    float inverse = largest > 1e-30f ? INT8_MAX / largest : 0;

    /* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
    for (int i = 0; i < BLOCK; i += LANES)
        store(bits + i, multiply_add(load(x + i), splat(inverse), splat(0x1.8p23f)));
    int32_t sums = 0; /* the first half's in the low 16 bits, the second half's above */
    for (int i = 0; i < BLOCK; i++) {
        int32_t value = (int8_t)bits[i], high = (value + 8) >> 4;
        if (DIGITS) out->values[DIGITS / 2][i] = (int8_t)(value - high * 16);
        if (DIGITS) out->values[DIGITS][i] = (int8_t)high;
        out->values[0][i] = (int8_t)value;
        sums += i < BLOCK / 2 ? value : value * 0x10000;
    }
    int32_t first = (int16_t)sums, second = (sums - first) / 0x10000;
    out->scale = largest / INT8_MAX; /* integers cannot hold NaN, so the scale passes it on */
    out->sum = (float)(first + second);
    out->minus_sums[0] = -first - second;
    out->minus_sums[1] = -first;
}

INLINE uvec quad_at(const InputBlock *x, int digit, int quad) {
    uint32_t word;
    memcpy(&word, x->values[digit] + quad * 4, sizeof word);
    return word + (uvec){0};
}

/* Adds the products of the `count` quads from `first` on, for each of `rows` rows. */
INLINE void add_quads(ivec sums[][PANEL_VECS], int rows, Form form, const Decoded w[PANEL_VECS],
                      const InputBlock *const x[], int first, int count) {
#if DOTS_QUADS
    UNROLLED_FOR (int q = first; q < first + count; q++)
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
                sums[r][j] = dot_quad(w[j].quads[q], quad_at(x[r], 0, q), sums[r][j]);
#else
    const int digits = takes_digits(form) ? DIGITS : 1;
    /* The most quads that cannot overflow. */
    const int run = takes_digits(form) ? count : min(count, 128 >> form.bits);
    UNROLLED_FOR (int start = first; start < first + count; start += run) {
        svec pairs[ROWS_AT_ONCE * DIGITS][PANEL_VECS]; /* for each digit of each row */
        UNROLLED_FOR (int q = start; q < start + run; q++)
            UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
                UNROLLED_FOR (int n = 0; n < rows * digits; n++) {
                    uvec inputs = quad_at(x[n / digits], takes_digits(form) + n % digits, q);
                    pairs[n][j] = q == start ? multiply_pair(w[j].quads[q], inputs)
                                             : dot_pair(w[j].quads[q], inputs, pairs[n][j]);
                }
        UNROLLED_FOR (int n = 0; n < rows * digits; n++)
            UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
                sums[n / digits][j] += widen_pairs(pairs[n][j], n % digits ? 16 : 1);
    }
#endif
}

/* Minus the sum of the values in one of a block's `parts`, in every lane. */
INLINE ivec minus_sum(const InputBlock *x, int parts, int part) {
    ivec whole = x->minus_sums[0] + (ivec){0}, first = x->minus_sums[1] + (ivec){0};
    return parts == 1 ? whole : part ? whole - first : first;
}

/* Adds the products of block `b` of each of `rows` rows with one block of a panel. */
INLINE void add_block(vec totals[][PANEL_VECS], int rows, Form form, const Decoded w[PANEL_VECS],
                      const InputBlock *const inputs[], int b) {
    const int zero = form.has_offsets ? 0 : 1 << (form.bits - 1), quads = QUADS / form.parts;
    const InputBlock *x[ROWS_AT_ONCE];
    UNROLLED_FOR (int r = 0; r < rows; r++) x[r] = inputs[r] + b;
    vec y[ROWS_AT_ONCE][PANEL_VECS];
    UNROLLED_FOR (int h = 0; h < form.parts; h++) {
        ivec sums[ROWS_AT_ONCE][PANEL_VECS];
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
                sums[r][j] = minus_sum(x[r], form.parts, h) * zero;
        add_quads(sums, rows, form, w, x, h * quads, quads);
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++) {
                vec sum = to_floats((uvec)sums[r][j]), scale = w[j].scales[h];
                y[r][j] = h ? multiply_add(sum, scale, y[r][j]) : sum * scale;
                if (!form.has_offsets) continue;
                sum = form.parts == 1 ? splat(x[r]->sum)
                                      : to_floats((uvec)-minus_sum(x[r], form.parts, h));
                y[r][j] = multiply_add(sum, w[j].offsets[h], y[r][j]);
            }
    }
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
            totals[r][j] = multiply_add(y[r][j], splat(x[r]->scale), totals[r][j]);
}

/* Where a panel's weights lie. */
typedef struct {
    const char *first; /* its first strip */
    size_t plane_bytes;
    const uint32_t *grid;
} EncodedPanel;

/* Decodes block `b` of the panel, and prefetches as many bytes further on. */
INLINE void decode_block(Decoded out[PANEL_VECS], Encoding encoding, EncodedPanel w, size_t b) {
    const size_t blocks = ENCODINGS[encoding].weights / BLOCK;
    const size_t stored_bytes = ENCODINGS[encoding].bytes * STRIP, bytes = stored_bytes / blocks;
    UNROLLED_FOR (int s = 0; s < PANEL / STRIP; s++) {
        const char *strip = w.first + s * w.plane_bytes;
        UNROLLED_FOR (size_t line = 0; line < bytes; line += 64)
            __builtin_prefetch(strip + b * bytes + WEIGHTS_AHEAD + line);
        UNROLLED_FOR (int j = 0; j < STRIP_VECS; j++) {
            Encoded in = {strip + b / blocks * stored_bytes, j * LANES, w.grid};
            decode(&out[s * STRIP_VECS + j], encoding, in, b % blocks);
        }
    }
}

/* With one row, each block is used once, straight from the registers. */
INLINE void multiply_row(Encoding encoding, vec out[PANEL_VECS], EncodedPanel w,
                         const InputBlock *x, int blocks) {
    vec totals[1][PANEL_VECS] = {0};
    for (int b = 0; b < blocks; b++) {
        Decoded block[PANEL_VECS];
        decode_block(block, encoding, w, b);
        add_block(totals, 1, FORMS[ENCODINGS[encoding].form], block, &x, b);
    }
    UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++) out[j] = totals[0][j];
}

/* Blocks `first` up to `end` of a panel. */
typedef struct {
    Decoded blocks[CHUNK][PANEL_VECS];
    int first, end;
} Chunk;

INLINE void decode_chunk(Encoding encoding, Chunk *restrict chunk, EncodedPanel w) {
    for (int b = chunk->first; b < chunk->end; b++)
        decode_block(chunk->blocks[b - chunk->first], encoding, w, b);
}

INLINE void add_tile(vec out[restrict][PANEL_VECS], int rows, Form form, const Chunk *chunk,
                     const InputBlock *const x[]) {
    vec totals[ROWS_AT_ONCE][PANEL_VECS];
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++) totals[r][j] = out[r][j];
    for (int b = chunk->first; b < chunk->end; b++)
        add_block(totals, rows, form, chunk->blocks[b - chunk->first], x, b);
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++) out[r][j] = totals[r][j];
}

INLINE void add_chunk(int form, vec out[][PANEL_VECS], const Chunk *chunk,
                      const InputBlock *const x[], int rows) {
    const int most = takes_digits(FORMS[form]) ? ceil_div(ROWS_AT_ONCE, 2) : ROWS_AT_ONCE;
    int r = 0;
    for (; r + most <= rows; r += most) add_tile(out + r, most, FORMS[form], chunk, x + r);
    UNROLLED_FOR (int rest = 1; rest < most; rest++)
        if (r + rest == rows) add_tile(out + r, rest, FORMS[form], chunk, x + r);
}

/* Calls `function(n, ...)` with a constant n equal to `value`, which is below `count`. */
#define WITH_CONSTANT(value, count, function, ...)                                                 \
    UNROLLED_FOR (int n = 0; n < (count); n++)                                                     \
        if (n == (int)(value)) function(n, __VA_ARGS__)

/* One panel of x W'. With several rows, a chunk is decoded once and then serves them all. */
__attribute__((noinline)) static void multiply_quantised(vec out[][PANEL_VECS], const Matrix *w,
                                                         int panel, const InputBlock *const x[],
                                                         int rows) {
    int blocks = w->inputs / BLOCK;
    size_t run = strip_bytes(w);
    EncodedPanel weights = {w->data + panel * run, w->outputs / PANEL * run, w->grid};
    if (rows == 1) {
        WITH_CONSTANT(w->encoding, NUM_ENCODINGS, multiply_row, out[0], weights, x[0], blocks);
        return;
    }
    memset(out, 0, (size_t)rows * sizeof *out);
    Chunk chunk;
    for (chunk.first = 0; chunk.first < blocks; chunk.first = chunk.end) {
        chunk.end = min(chunk.first + CHUNK, blocks);
        WITH_CONSTANT(w->encoding, NUM_ENCODINGS, decode_chunk, &chunk, weights);
        WITH_CONSTANT(ENCODINGS[w->encoding].form, NUM_FORMS, add_chunk, out, &chunk, x, rows);
    }
}
