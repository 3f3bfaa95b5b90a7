/* The matmul with quantised weights, whose inputs are rounded to blocks of 8-bit values.
 *
 * Within a block, sums are exact integers. Each block's sum is then scaled and added to a float,
 * in the order of the blocks, whatever the number of rows.
 */
#pragma once

#include "decode.h"
#include "input_blocks.h"

enum {
    WEIGHTS_AHEAD = 2048, /* bytes beyond the next stored block */
    INPUTS_AHEAD = 3,     /* blocks; the rows are too many for the CPU's prefetchers to follow */
};

_Static_assert((ROWS_AT_ONCE & (ROWS_AT_ONCE - 1)) == 0, "the last rows are halved into tiles");

/* Where a panel's weights lie. */
typedef struct {
    const char *first; /* its first strip */
    size_t plane_bytes;
    const uint32_t *grid;
} EncodedPanel;

INLINE EncodedPanel encoded_panel(const Matrix *w, int panel) {
    size_t run = strip_bytes(w);
    return (EncodedPanel){w->data + panel * run, w->outputs / PANEL * run, w->grid};
}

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

/* dot_lane reads a weight's top bit as its sign, so for it those of 8 bits are centred. */
INLINE bool is_signed(Form form) { return DOTS_LANES && form.bits == 8; }

INLINE uvec weight_quad(WeightBlock w, int j, int quad) {
    if (w.values) return w.values[j][quad];
    uvec values = decode_quad(w.encoding, encoded_at(w.panel, w.offset, j), w.index, quad);
    return is_signed(ENCODINGS[w.encoding].form) ? values ^ 0x80808080 : values;
}

/* What weights of -2^(bits - 1) would give with one of a block's `parts`, in every lane. */
INLINE ivec correction(const InputBlock *x, int bits, int parts, int part) {
    ivec whole = x->corrections[0] + (ivec){0}, first = x->corrections[1] + (ivec){0};
    return (parts == 1 ? whole : part ? whole - first : first) >> (8 - bits);
}

/* Whether a block's sums start from the bits of BIAS. One fused multiply-add then converts and
 * scales them, with the same result, since BIAS times a scale is exact. In MXFP4 that could
 * overflow. On x86 it pays only with registers to spare, and with no correction to add it to. */
INLINE bool is_biased(Encoding encoding) {
    const Form form = ENCODINGS[encoding].form;
    if (!DOTS_QUADS || form.parts > 1 || encoding == MXFP4) return false;
    return DOTS_LANES || (LANES == 16 && form.has_offsets);
}

INLINE ivec bias_of(Encoding encoding) {
    return is_biased(encoding) ? (ivec)splat(BIAS) : (ivec){0};
}

/* Scales the sums of part `h` of a block, and adds them to `y`, which holds any earlier part. */
INLINE vec add_part(vec y, ivec sums, int h, Encoding encoding, const Scales *s,
                    const InputBlock *x) {
    const Form form = ENCODINGS[encoding].form;
    if (is_biased(encoding)) y = multiply_add((vec)sums, s->scales[h], s->scaled_bias);
    else if (h == 0) y = to_floats((uvec)sums) * s->scales[h];
    else y = multiply_add(to_floats((uvec)sums), s->scales[h], y);
    if (!form.has_offsets) return y;
    vec sum = form.parts == 1 ? splat(x->sum) : to_floats((uvec)-correction(x, 1, form.parts, h));
    return multiply_add(sum, s->offsets[h], y);
}

#if DOTS_LANES
#include "lanes.h"
#else
INLINE uvec input_quad(const InputBlock *x, int digit, int quad) {
    uint32_t word;
    memcpy(&word, x->values[digit] + quad * 4, sizeof word);
    return word + (uvec){0};
}

/* Whether a correction enters the 16-bit sums, not the wide ones. Centred so, 6-bit weights can be
 * summed over half a block without overflow, which is twice as far. */
INLINE bool corrects_pairs(Form form) { return !DOTS_QUADS && form.bits == 6; }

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
    const int run = digits > 1             ? count
                    : corrects_pairs(form) ? QUADS / 2
                                           : min(count, 128 >> form.bits);
    UNROLLED_FOR (int start = first; start < first + count; start += run) {
        svec pairs[ROWS_AT_ONCE * MAX_DIGITS][PANEL_VECS]; /* for each digit of each row */
        UNROLLED_FOR (int q = start; q < start + run; q++)
            UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
                UNROLLED_FOR (int n = 0; n < rows * digits; n++) {
                    uvec inputs = input_quad(x[n / digits], n % digits, q);
                    pairs[n][j] = q == start ? multiply_pair(weight_quad(w, j, q), inputs)
                                             : dot_pair(weight_quad(w, j, q), inputs, pairs[n][j]);
                    if (q == start && corrects_pairs(form))
                        pairs[n][j] += (svec)(x[n]->pair_corrections[start / run] + (uvec){0});
                }
        UNROLLED_FOR (int n = 0; n < rows * digits; n++)
            UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
                sums[n / digits][j] += widen_pairs(pairs[n][j], n % digits ? 16 : 1);
    }
#endif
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
                    bias_of(w.encoding) + (form.has_offsets || corrects_pairs(form)
                                               ? (ivec){0}
                                               : correction(x[r], form.bits, form.parts, h));
        add_quads(sums, rows, form, w, x, h * quads, quads);
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
                y[r][j] = add_part(h ? y[r][j] : (vec){0}, sums[r][j], h, w.encoding, &s[j], x[r]);
    }
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
            totals[r][j] = multiply_add(y[r][j], splat(x[r]->scale), totals[r][j]);
}
#endif

/* Those of `count` blocks, from `w` on. */
INLINE void decode_scales(Scales out[restrict][PANEL_VECS], WeightBlock w, int count) {
    const Form form = ENCODINGS[w.encoding].form;
    UNROLLED_IF_WIDE (int j = 0; j < PANEL_VECS; j++) {
        Encoded in = encoded_at(w.panel, w.offset, j);
        UNROLLED_FOR (int b = 0; b < count; b++)
            UNROLLED_FOR (int h = 0; h < form.parts; h++) {
                vec scale = out[b][j].scales[h] = decode_scale(w.encoding, in, w.index + b, h);
                if (is_biased(w.encoding)) out[b][j].scaled_bias = scale * -BIAS;
                if (form.has_offsets)
                    out[b][j].offsets[h] = decode_offset(w.encoding, in, w.index + b, h);
            }
    }
}

INLINE const Values *decode_values(Values out[PANEL_VECS], WeightBlock w) {
    UNROLLED_IF_WIDE (int j = 0; j < PANEL_VECS; j++)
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
    /* Scales that would not stay in registers are cheaper to decode a super-block at a time. */
    const bool stores_scales = PANEL_VECS > 2 || ENCODINGS[encoding].grid_size;
    memset(out, 0, (size_t)rows * sizeof *out);
    size_t offset = 0;
    for (int first = 0; first < count; first += blocks, offset += stored_bytes) {
        Scales stored[SUPERBLOCK / BLOCK][PANEL_VECS];
        if (stores_scales) decode_scales(stored, (WeightBlock){encoding, w, offset}, blocks);
        ROLLED_FOR (int b = 0; b < blocks; b++) {
            prefetch_strips(w, offset + stored_bytes + WEIGHTS_AHEAD + b * bytes, bytes);
            WeightBlock block = {encoding, w, offset, b};
            Scales held[PANEL_VECS];
            if (!stores_scales) decode_scales(&held, block, 1);
            const Scales *s = stores_scales ? stored[b] : held;
            Values values[PANEL_VECS];
            if (decodes_first) block.values = decode_values(values, block);
            int r = 0;
            for (; r + at_once <= rows; r += at_once)
                add_block(out + r, at_once, form, block, s, x + r, first + b);
            UNROLLED_FOR (int rest = at_once / 2; rest > 0; rest /= 2) {
                if (!(rows & rest)) continue;
                add_block(out + r, rest, form, block, s, x + r, first + b);
                r += rest;
            }
        }
    }
}

/* With one row for a constant, the sums stay in registers. So does the decoded block, except beside
 * the sums of two digits and in NEON's short vectors: there, it is faster to decode each quad as it
 * is used.
 * With 16 lanes, Q6_K's loop for one row draws a tenth less from memory than its general loop. */
INLINE void multiply_as(Encoding encoding, vec out[][PANEL_VECS], EncodedPanel w,
                        const char *const x[], int rows, int count) {
    bool has_room = !DOTS_LANES && digits_for(ENCODINGS[encoding].form) == 1;
    bool has_own_loop = ROWS_AT_ONCE > 1 && !(LANES == 16 && encoding == Q6_K);
    if (has_own_loop && rows == 1) multiply_blocks(encoding, out, w, x, 1, count, has_room);
    else multiply_blocks(encoding, out, w, x, rows, count, true);
}

/* A function for each type, since compilers allocate registers badly in one that has them all. */
#define AS_FUNCTION(encoding, ...)                                                                 \
    __attribute__((noinline)) static void multiply_##encoding(                                     \
        vec out[][PANEL_VECS], const Matrix *w, int panel, const char *const x[], int rows) {      \
        multiply_as(encoding, out, encoded_panel(w, panel), x, rows, w->inputs / BLOCK);           \
    }
EACH_ENCODING(AS_FUNCTION)

#define AS_CASE(encoding, ...)                                                                     \
    case encoding:                                                                                 \
        multiply_##encoding(out, w, panel, x, rows);                                               \
        break;

/* One panel of x W', for up to ROWS_PER_DECODE converted rows. */
INLINE void multiply_quantised(vec out[][PANEL_VECS], const Matrix *w, int panel,
                               const char *const x[], int rows) {
    switch (w->encoding) { EACH_ENCODING(AS_CASE) }
}
