/* The matmul with quantised weights, whose inputs are rounded to blocks of 8-bit values.
 *
 * Within a block, sums are exact integers. Each block's sum is then scaled and added to a float,
 * in the order of the blocks, whatever the number of rows.
 */
#pragma once

#include "decode.h"

enum {
    MAX_DIGITS = DOTS_QUADS ? 1 : 2,
    WEIGHTS_AHEAD = 2048, /* bytes beyond the next stored block */
    INPUTS_AHEAD = 3,     /* blocks; the rows are too many for the CPU's prefetchers to follow */
};

/* BLOCK inputs, quantised. In a converted row, these lie one after another. */
typedef struct {
    float scale, sum;
    /* What weights of -128 would give with all the values, and with the first half. A product
     * starts from such a sum, which cancels what was added to make the weights unsigned. */
    int32_t corrections[2];
    int8_t values[][BLOCK]; /* for each digit */
} InputBlock;

_Static_assert((ROWS_AT_ONCE & (ROWS_AT_ONCE - 1)) == 0, "the last rows are halved into tiles");
_Static_assert(sizeof(InputBlock) + MAX_DIGITS * BLOCK <= BLOCK * sizeof(float),
               "a converted row must fit where its floats would");

/* Without DOTS_QUADS, products are first summed in 16 bits, and two products of full bytes could
 * overflow that. So for 8-bit weights, each input is split into a low and a high digit of base 16,
 * both from -8 to 8. A whole block's sum for one digit then fits. */
INLINE int digits_for(Form form) { return form.bits == 8 ? MAX_DIGITS : 1; }

INLINE size_t input_block_bytes(int digits) { return sizeof(InputBlock) + digits * BLOCK; }

static int converted_bytes(const Matrix *w) {
    return w->inputs / BLOCK * (int)input_block_bytes(digits_for(ENCODINGS[w->encoding].form));
}

/* Adds in the 16-bit fields of a word, since summing across a vector is slower. */
INLINE int sum_of_16(const int8_t values[16]) {
    const uint64_t ones = 0x0001000100010001;
    uint64_t words[2], sums = 0;
    memcpy(words, values, sizeof words);
    UNROLLED_FOR (int i = 0; i < 2; i++) {
        uint64_t biased = words[i] ^ ones * 0x8080;
        sums += (biased & ones * 0xff) + (biased >> 8 & ones * 0xff);
    }
    return (int)(sums * ones >> 48) - 16 * 128;
}

/* Magnitudes are ordered as their bits are, and NaN is above them all. */
INLINE int32_t largest_magnitude(const float x[BLOCK]) {
    int32_t top = 0;
    for (int i = 0; i < BLOCK; i++) {
        int32_t word;
        memcpy(&word, x + i, sizeof word);
        top = max(top, word & INT32_MAX);
    }
    return top;
}

INLINE void split_into_digits(int8_t out[][BLOCK], const int8_t values[BLOCK]) {
    typedef int8_t Bytes __attribute__((vector_size(BLOCK), aligned(1), may_alias));
    Bytes whole = *(const Bytes *)values, low = ((whole & 15) ^ 8) - 8;
    *(Bytes *)out[0] = low;
    *(Bytes *)out[1] = (whole >> 4) - (low < 0); /* a true comparison is -1 */
}

INLINE void quantise_block(InputBlock *restrict out, const float *restrict x, float inverse,
                           int digits) {
    /* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
    int32_t bits[BLOCK];
    UNROLLED_FOR (int i = 0; i < BLOCK; i += LANES)
        store(bits + i, multiply_add(load(x + i), splat(inverse), splat(0x1.8p23f)));
    int8_t values[BLOCK];
    for (int i = 0; i < BLOCK; i++) values[i] = (int8_t)bits[i];
    if (digits == 1) memcpy(out->values, values, BLOCK);
    else split_into_digits(out->values, values);
    int first = sum_of_16(values), sum = first + sum_of_16(values + BLOCK / 2);
    out->sum = (float)sum;
    out->corrections[0] = -128 * sum;
    out->corrections[1] = -128 * first;
}

/* Finds the scales of LANES blocks before it rounds any, so that no block waits for its own. */
static void quantise_row(char *restrict out, const float *restrict x, const Matrix *w) {
    const int digits = digits_for(ENCODINGS[w->encoding].form);
    const size_t bytes = input_block_bytes(digits);
    for (int blocks = w->inputs / BLOCK; blocks > 0; blocks -= LANES, x += LANES * BLOCK) {
        int32_t tops[LANES] = {0};
        int count = min(blocks, LANES);
        ROLLED_FOR (int b = 0; b < count; b++) tops[b] = largest_magnitude(x + b * BLOCK);
        vec largest = load(tops), inverses = keep(largest > 1e-30f, INT8_MAX / largest);
        vec scales = largest / INT8_MAX; /* integers cannot hold NaN, so the scale passes it on */
        ROLLED_FOR (int b = 0; b < count; b++, out += bytes) {
            UNROLLED_FOR (int line = 0; line < MAX_DIGITS; line++)
                __builtin_prefetch(out + LANES * bytes + line * 64, 1);
            UNROLLED_FOR (int i = 0; i < BLOCK; i += STRIP)
                __builtin_prefetch(x + (LANES + b) * BLOCK + i);
            InputBlock *block = (InputBlock *)out;
            block->scale = scales[b];
            quantise_block(block, x + b * BLOCK, inverses[b], digits);
        }
    }
}

/* Where a panel's weights lie. */
typedef struct {
    const char *first; /* its first strip */
    size_t plane_bytes;
    const uint32_t *grid;
} EncodedPanel;

/* Vector `j` of the stored block that starts `offset` bytes into a panel's strips. */
INLINE Encoded encoded_at(EncodedPanel w, size_t offset, int j) {
    return (Encoded){w.first + j / STRIP_VECS * w.plane_bytes + offset, j % STRIP_VECS * LANES,
                     w.grid};
}

/* One block of a panel's weights. */
typedef struct {
    Encoding encoding;
    EncodedPanel panel;
    size_t offset;        /* of its stored block */
    unsigned index;       /* within that */
    const Values *values; /* (PANEL_VECS,), or NULL to decode each quad as it is used */
} WeightBlock;

INLINE uvec weight_quad(WeightBlock w, int j, int quad) {
    if (w.values) return w.values[j][quad];
    return decode_quad(w.encoding, encoded_at(w.panel, w.offset, j), w.index, quad);
}

INLINE uvec input_quad(const InputBlock *x, int digit, int quad) {
    uint32_t word;
    memcpy(&word, x->values[digit] + quad * 4, sizeof word);
    return word + (uvec){0};
}

/* Adds the products of the `count` quads from `first` on, for each of `rows` rows. */
INLINE void add_quads(ivec sums[][PANEL_VECS], int rows, Form form, WeightBlock w,
                      const InputBlock *const x[], int first, int count) {
#if DOTS_QUADS
    UNROLLED_FOR (int q = first; q < first + count; q++)
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
                sums[r][j] = dot_quad(weight_quad(w, j, q), input_quad(x[r], 0, q), sums[r][j]);
#else
    const int digits = digits_for(form);
    /* The most quads that cannot overflow. */
    const int run = digits > 1 ? count : min(count, 128 >> form.bits);
    UNROLLED_FOR (int start = first; start < first + count; start += run) {
        svec pairs[ROWS_AT_ONCE * MAX_DIGITS][PANEL_VECS]; /* for each digit of each row */
        UNROLLED_FOR (int q = start; q < start + run; q++)
            UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
                UNROLLED_FOR (int n = 0; n < rows * digits; n++) {
                    uvec inputs = input_quad(x[n / digits], n % digits, q);
                    pairs[n][j] = q == start ? multiply_pair(weight_quad(w, j, q), inputs)
                                             : dot_pair(weight_quad(w, j, q), inputs, pairs[n][j]);
                }
        UNROLLED_FOR (int n = 0; n < rows * digits; n++)
            UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
                sums[n / digits][j] += widen_pairs(pairs[n][j], n % digits ? 16 : 1);
    }
#endif
}

/* What weights of -2^(bits - 1) would give with one of a block's `parts`, in every lane. */
INLINE ivec correction(const InputBlock *x, int bits, int parts, int part) {
    ivec whole = x->corrections[0] + (ivec){0}, first = x->corrections[1] + (ivec){0};
    return (parts == 1 ? whole : part ? whole - first : first) >> (8 - bits);
}

/* Adds the products of block `b` of each of `rows` rows with one block of a panel. */
INLINE void add_block(vec totals[][PANEL_VECS], int rows, Form form, WeightBlock w,
                      const Scales s[PANEL_VECS], const char *const inputs[], int b) {
    const int quads = QUADS / form.parts;
    const size_t bytes = input_block_bytes(digits_for(form));
    const InputBlock *x[ROWS_AT_ONCE];
    UNROLLED_FOR (int r = 0; r < rows; r++) {
        x[r] = (const InputBlock *)(inputs[r] + b * bytes);
        UNROLLED_FOR (size_t line = 0; line < bytes; line += 64)
            __builtin_prefetch(inputs[r] + (b + INPUTS_AHEAD) * bytes + line);
    }
    vec y[ROWS_AT_ONCE][PANEL_VECS];
    UNROLLED_FOR (int h = 0; h < form.parts; h++) {
        ivec sums[ROWS_AT_ONCE][PANEL_VECS];
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
                sums[r][j] =
                    form.has_offsets ? (ivec){0} : correction(x[r], form.bits, form.parts, h);
        add_quads(sums, rows, form, w, x, h * quads, quads);
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++) {
                vec sum = to_floats((uvec)sums[r][j]), scale = s[j].scales[h];
                y[r][j] = h ? multiply_add(sum, scale, y[r][j]) : sum * scale;
                if (!form.has_offsets) continue;
                sum = form.parts == 1 ? splat(x[r]->sum)
                                      : to_floats((uvec)-correction(x[r], 1, form.parts, h));
                y[r][j] = multiply_add(sum, s[j].offsets[h], y[r][j]);
            }
    }
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
            totals[r][j] = multiply_add(y[r][j], splat(x[r]->scale), totals[r][j]);
}

INLINE void decode_scales(Scales out[restrict][PANEL_VECS], Encoding encoding, EncodedPanel w,
                          size_t offset) {
    const Form form = ENCODINGS[encoding].form;
    UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++) {
        Encoded in = encoded_at(w, offset, j);
        UNROLLED_FOR (int b = 0; b < ENCODINGS[encoding].weights / BLOCK; b++)
            UNROLLED_FOR (int h = 0; h < form.parts; h++) {
                out[b][j].scales[h] = decode_scale(encoding, in, b, h);
                if (form.has_offsets) out[b][j].offsets[h] = decode_offset(encoding, in, b, h);
            }
    }
}

INLINE const Values *decode_values(Values out[PANEL_VECS], WeightBlock w) {
    UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
        UNROLLED_FOR (int q = 0; q < QUADS; q++) out[j][q] = weight_quad(w, j, q);
    return out;
}

INLINE void prefetch_strips(EncodedPanel w, size_t offset, size_t bytes) {
    UNROLLED_FOR (int s = 0; s < PANEL / STRIP; s++)
        UNROLLED_FOR (size_t line = 0; line < bytes; line += 64)
            __builtin_prefetch(w.first + s * w.plane_bytes + offset + line);
}

/* Each block is decoded once and then serves every row, so the rows' sums are in memory. */
INLINE void multiply_blocks(Encoding encoding, vec out[restrict][PANEL_VECS], EncodedPanel w,
                            const char *const x[], int rows, int count, bool decodes_first) {
    const Form form = ENCODINGS[encoding].form;
    const int at_once = ceil_div(ROWS_AT_ONCE, digits_for(form));
    const int blocks = ENCODINGS[encoding].weights / BLOCK;
    const size_t stored_bytes = ENCODINGS[encoding].bytes * STRIP, bytes = stored_bytes / blocks;
    memset(out, 0, (size_t)rows * sizeof *out);
    size_t offset = 0;
    for (int first = 0; first < count; first += blocks, offset += stored_bytes) {
        Scales scales[SUPERBLOCK / BLOCK][PANEL_VECS];
        decode_scales(scales, encoding, w, offset);
        ROLLED_FOR (int b = 0; b < blocks; b++) {
            prefetch_strips(w, offset + stored_bytes + WEIGHTS_AHEAD + b * bytes, bytes);
            Values values[PANEL_VECS];
            WeightBlock block = {encoding, w, offset, b};
            if (decodes_first) block.values = decode_values(values, block);
            int r = 0;
            for (; r + at_once <= rows; r += at_once)
                add_block(out + r, at_once, form, block, scales[b], x + r, first + b);
            UNROLLED_FOR (int rest = at_once / 2; rest > 0; rest /= 2) {
                if (!(rows & rest)) continue;
                add_block(out + r, rest, form, block, scales[b], x + r, first + b);
                r += rest;
            }
        }
    }
}

/* With one row for a constant, the sums stay in registers. So does the decoded block, except beside
 * the sums of two digits: there, it is faster to decode each quad as it is used. */
INLINE void multiply_as(Encoding encoding, vec out[][PANEL_VECS], EncodedPanel w,
                        const char *const x[], int rows, int count) {
    bool has_room = digits_for(ENCODINGS[encoding].form) == 1;
    if (ROWS_AT_ONCE > 1 && rows == 1) multiply_blocks(encoding, out, w, x, 1, count, has_room);
    else multiply_blocks(encoding, out, w, x, rows, count, true);
}

#define AS_CASE(encoding, ...)                                                                     \
    case encoding:                                                                                 \
        multiply_as(encoding, out, weights, x, rows, blocks);                                      \
        break;

/* One panel of x W', for up to ROWS_PER_DECODE converted rows. */
__attribute__((noinline)) static void multiply_quantised(vec out[][PANEL_VECS], const Matrix *w,
                                                         int panel, const char *const x[],
                                                         int rows) {
    size_t run = strip_bytes(w);
    EncodedPanel weights = {w->data + panel * run, w->outputs / PANEL * run, w->grid};
    int blocks = w->inputs / BLOCK;
    switch (w->encoding) { EACH_ENCODING(AS_CASE) }
}
