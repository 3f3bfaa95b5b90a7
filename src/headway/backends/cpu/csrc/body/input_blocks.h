/* Rounds the inputs of a matmul with quantised weights to blocks of 8-bit values. */
#pragma once

#include "winograd.h"

enum { MAX_DIGITS = DOTS_QUADS ? 1 : 2 };

/* The low bits of this float plus a small number hold the nearest integer to that number. */
#define BIAS 0x1.8p23f

/* BLOCK inputs, quantised. In a converted row, these lie one after another. */
typedef struct {
    float scale, sum;
    /* What weights of -128 would give with all the values, and with the first half. A product
     * starts from such a sum, which cancels what was added to make the weights unsigned. */
    int32_t corrections[2];
#if !DOTS_QUADS
    uint32_t pair_corrections[2]; /* what weights of -32 would give in each half's 16-bit sums */
#endif
    int8_t values[][BLOCK]; /* for each digit */
} InputBlock;

_Static_assert(sizeof(InputBlock) + MAX_DIGITS * BLOCK <= BLOCK * sizeof(float),
               "a converted row must fit where its floats would");

/* Without DOTS_QUADS, products are first summed in 16 bits, and two products of full bytes could
 * overflow that. So for 8-bit weights, each input is split into a low and a high digit of base 16,
 * both from -8 to 8. A whole block's sum for one digit then fits. */
INLINE int digits_for(Form form) { return form.bits == 8 ? MAX_DIGITS : 1; }

INLINE size_t input_block_bytes(int digits) { return sizeof(InputBlock) + digits * BLOCK; }

static int converted_bytes(const Matrix *w) {
    size_t bytes = input_block_bytes(digits_for(ENCODINGS[w->encoding].form));
    return w->inputs / BLOCK * (int)(uses_winograd(w) ? bytes + sizeof(int32_t) : bytes);
}

static bool converts_for(const Matrix *a, const Matrix *b) {
    if (rounds_for_winograd(b)) return a->encoding == b->encoding;
    return digits_for(ENCODINGS[a->encoding].form) == digits_for(ENCODINGS[b->encoding].form);
}

/* In Winograd's product, an input plus a centred weight must fit in a byte. */
INLINE int largest_input(const Matrix *w) {
    return rounds_for_winograd(w) ? 128 - centre_of(ENCODINGS[w->encoding].form) : INT8_MAX;
}

/* In its two 16-bit fields, the sums of the first and of the second pairs of four quads, each plus
 * 1024. This adds in the fields of a word, since summing across a vector is slower. */
INLINE uint32_t sum_pairs(const int8_t values[16]) {
    const uint64_t ones = 0x0001000100010001;
    uint64_t words[2], sums = 0;
    memcpy(words, values, sizeof words);
    UNROLLED_FOR (int i = 0; i < 2; i++) {
        uint64_t biased = words[i] ^ ones * 0x8080;
        sums += (biased & ones * 0xff) + (biased >> 8 & ones * 0xff);
    }
    return (uint32_t)(sums + (sums >> 32));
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
    int32_t bits[BLOCK];
    UNROLLED_FOR (int i = 0; i < BLOCK; i += LANES)
        store(bits + i, multiply_add(load(x + i), splat(inverse), splat(BIAS)));
    int8_t values[BLOCK];
    for (int i = 0; i < BLOCK; i++) values[i] = (int8_t)bits[i];
    if (digits == 1) memcpy(out->values, values, BLOCK);
    else split_into_digits(out->values, values);
    int halves[2];
    UNROLLED_FOR (int h = 0; h < 2; h++) {
        uint32_t pairs = sum_pairs(values + h * BLOCK / 2);
        halves[h] = (int)(pairs * 0x10001 >> 16) - 2 * 1024;
#if !DOTS_QUADS
        /* Each field is 2^15 too high until the last step, so that neither borrows. */
        out->pair_corrections[h] = 32 * (2048 * 0x10001 - pairs) ^ 0x80008000;
#endif
    }
    int first = halves[0], sum = first + halves[1];
    out->sum = (float)sum;
    out->corrections[0] = -128 * sum;
    out->corrections[1] = -128 * first;
}

/* Finds the scales of LANES blocks before it rounds any, so that no block waits for its own. */
static void quantise_row(char *restrict out, const float *restrict x, const Matrix *w) {
    const int digits = digits_for(ENCODINGS[w->encoding].form);
    const size_t bytes = input_block_bytes(digits);
    const float limit = (float)largest_input(w);
    for (int blocks = w->inputs / BLOCK; blocks > 0; blocks -= LANES, x += LANES * BLOCK) {
        int32_t tops[LANES] = {0};
        int count = min(blocks, LANES);
        ROLLED_FOR (int b = 0; b < count; b++) tops[b] = largest_magnitude(x + b * BLOCK);
        vec largest = load(tops), inverses = keep(largest > 1e-30f, limit / largest);
        vec scales = largest / limit; /* integers cannot hold NaN, so the scale passes it on */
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
