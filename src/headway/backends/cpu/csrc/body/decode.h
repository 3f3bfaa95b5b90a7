/* Decodes GGUF's quantised types exactly, into the forms that encodings.h defines.
 *
 * Each lane is one output, and holds a field of its block as the file has it. Every type keeps the
 * bits of four consecutive weights, a quad, in the four bytes of a word or in one index. So a few
 * shifts and masks give a quad in each lane, which is what the dot products take.
 */
#pragma once

enum { QUADS = BLOCK / 4 };

/* One block of LANES outputs. */
typedef struct {
    uvec quads[QUADS];
    vec scales[2], offsets[2]; /* for each part of the block */
} Decoded;

/* A stored block or super-block of LANES outputs. */
typedef struct {
    const char *strip;
    int column; /* of the first lane, within the strip */
    const uint32_t *grid;
} Encoded;

/* ---- Fields, by their offset in the file's block ---- */

INLINE uvec word_at(Encoded in, int offset, int index) {
    return (uvec)load(in.strip + (offset + 4 * index) * STRIP + in.column * 4);
}

INLINE vec f16_at(Encoded in, int offset) {
    return load_f16(in.strip + offset * STRIP + in.column * 2);
}

INLINE uvec byte_at(Encoded in, int offset) {
    return load_u8(in.strip + offset * STRIP + in.column);
}

/* `count` bits from bit `first` on, in the words that start at `offset`. */
INLINE uvec bits_at(Encoded in, int offset, int first, int count) {
    return word_at(in, offset, first / 32) >> first % 32 & ((1u << count) - 1);
}

INLINE vec to_floats(uvec integers) { return __builtin_convertvector((ivec)integers, vec); }

/* In each byte, moves `count` bits from place `from` to place `to`, and clears the others. */
INLINE uvec moved(uvec words, int from, int count, int to) {
    uvec shifted = from < to ? words << (to - from) : words >> (from - to);
    return shifted & ((1u << count) - 1) * 0x01010101 << to;
}

/* Sixteen bytes hold weights 0 to 15 in their low nibbles, and the rest in their high ones. */
INLINE uvec nibbles_at(Encoded in, int offset, int quad) {
    return moved(word_at(in, offset, quad % 4), quad / 4 * 4, 4, 0);
}

INLINE uvec swap_bits(uvec words, uint32_t mask, int distance) {
    uvec differences = (words ^ words >> distance) & mask;
    return words ^ differences ^ differences << distance;
}

/* Bit i of `flags` is for weight i. Returns those of a quad, each at `place` in its own byte. */
INLINE uvec flags_of(uvec flags, int quad, int place) {
    uvec by_byte = swap_bits(swap_bits(flags, 0x00aa00aa, 7), 0x0000cccc, 14);
    return moved(by_byte, quad % 2 * 4 + quad / 2, 1, place);
}

/* ---- The types that store each block alone ---- */

/* Q4_0, Q4_1, Q5_0 and Q5_1: a scale, maybe an offset, maybe the fifth bits, and nibbles. */
INLINE void decode_nibbles(Decoded *out, Encoded in, Form form) {
    int fifths = form.has_offsets ? 4 : 2, nibbles = form.bits == 5 ? fifths + 4 : fifths;
    out->scales[0] = f16_at(in, 0);
    if (form.has_offsets) out->offsets[0] = f16_at(in, 2);
    uvec flags = word_at(in, fifths, 0);
    UNROLLED_FOR (int q = 0; q < QUADS; q++)
        out->quads[q] =
            nibbles_at(in, nibbles, q) | (form.bits == 5 ? flags_of(flags, q, 4) : (uvec){0});
}

INLINE void decode_q8_0(Decoded *out, Encoded in) {
    out->scales[0] = f16_at(in, 0);
    UNROLLED_FOR (int q = 0; q < QUADS; q++) out->quads[q] = word_at(in, 2, q) ^ 0x80808080;
}

/* Twice the values of the E2M1 floats, plus 16. */
static const uint8_t MXFP4_LEVELS[16] = {16, 17, 18, 19, 20, 22, 24, 28,
                                         16, 15, 14, 13, 12, 10, 8,  4};
/* The levels of both IQ4 types, plus 128. */
static const uint8_t IQ4_LEVELS[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                       129, 141, 153, 166, 181, 197, 217, 241};

INLINE void decode_levels(Decoded *out, Encoded in, int offset, const uint8_t levels[16]) {
    UNROLLED_FOR (int q = 0; q < QUADS; q++)
        out->quads[q] = look_up_bytes(levels, nibbles_at(in, offset, q));
}

/* The scale is 2^(exponent - 128), which for the two lowest exponents is denormal. */
INLINE void decode_mxfp4(Decoded *out, Encoded in) {
    uvec exponents = byte_at(in, 0);
    out->scales[0] =
        choose((ivec)exponents < 2, (vec)((exponents + 1) << 21), (vec)((exponents - 1) << 23));
    decode_levels(out, in, 1, MXFP4_LEVELS);
}

INLINE void decode_iq4_nl(Decoded *out, Encoded in) {
    out->scales[0] = f16_at(in, 0);
    decode_levels(out, in, 2, IQ4_LEVELS);
}

/* ---- The types that store super-blocks. Block b multiplies their scales by its subscales ---- */

/* Each 32 bytes hold `count` bits of the weights of 8 / `count` blocks. */
INLINE uvec plane_at(Encoded in, int offset, int count, int b, int quad, int place) {
    uvec words = word_at(in, offset + b * count / 8 * BLOCK, quad);
    return moved(words, b * count % 8, count, place);
}

INLINE void decode_q2_k(Decoded *out, Encoded in, int b) {
    UNROLLED_FOR (int h = 0; h < 2; h++) {
        out->scales[h] = f16_at(in, 80) * to_floats(bits_at(in, 0, 16 * b + 8 * h, 4));
        out->offsets[h] = -f16_at(in, 82) * to_floats(bits_at(in, 0, 16 * b + 8 * h + 4, 4));
    }
    UNROLLED_FOR (int q = 0; q < QUADS; q++) out->quads[q] = plane_at(in, 16, 2, b, q, 0);
}

INLINE void decode_q3_k(Decoded *out, Encoded in, int b) {
    UNROLLED_FOR (int h = 0; h < 2; h++) {
        int i = 2 * b + h;
        uvec low = bits_at(in, 96, i % 8 * 8 + i / 8 * 4, 4);
        uvec high = bits_at(in, 104, i % 4 * 8 + i / 4 * 2, 2);
        out->scales[h] = f16_at(in, 108) * to_floats((low | high << 4) - 32);
    }
    UNROLLED_FOR (int q = 0; q < QUADS; q++)
        out->quads[q] = plane_at(in, 32, 2, b, q, 0) | plane_at(in, 0, 1, b, q, 2);
}

/* Two words hold the first four subscales of the scale and of the offset. Their spare bits, above
 * the nibbles of the third word, make the last four. */
INLINE vec six_bit_subscale(Encoded in, int which, int b) {
    uvec firsts = word_at(in, 4, which), nibbles = word_at(in, 4, 2);
    uvec four = b < 4 ? firsts : moved(nibbles, 4 * which, 4, 0) | moved(firsts, 6, 2, 4);
    return to_floats(four >> b % 4 * 8 & 63);
}

INLINE void decode_q4_k_or_q5_k(Decoded *out, Encoded in, int b, int bits) {
    out->scales[0] = f16_at(in, 0) * six_bit_subscale(in, 0, b);
    out->offsets[0] = -f16_at(in, 2) * six_bit_subscale(in, 1, b);
    UNROLLED_FOR (int q = 0; q < QUADS; q++)
        out->quads[q] = bits == 4 ? plane_at(in, 16, 4, b, q, 0)
                                  : plane_at(in, 48, 4, b, q, 0) | plane_at(in, 16, 1, b, q, 4);
}

INLINE void decode_q6_k(Decoded *out, Encoded in, int b) {
    UNROLLED_FOR (int h = 0; h < 2; h++) {
        uvec topmost = word_at(in, 192, b / 2) << (24 - b % 2 * 16 - h * 8);
        out->scales[h] = f16_at(in, 208) * to_floats((uvec)((ivec)topmost >> 24));
    }
    int swapped = (b & 4) | (b & 1) << 1 | (b & 2) >> 1; /* blocks b and b + 2 share their bytes */
    UNROLLED_FOR (int q = 0; q < QUADS; q++)
        out->quads[q] = plane_at(in, 0, 4, swapped, q, 0) | plane_at(in, 128, 2, b, q, 4);
}

INLINE void decode_iq4_xs(Decoded *out, Encoded in, int b) {
    uvec high = byte_at(in, 2 + b / 4) >> b % 4 * 2 & 3;
    out->scales[0] = f16_at(in, 0) * to_floats((bits_at(in, 4, 4 * b, 4) | high << 4) - 32);
    decode_levels(out, in, 8 + 16 * b, IQ4_LEVELS);
}

/* In the IQ3 types a quad is an index into a grid of magnitudes, and four signs. */
INLINE uvec signed_quad(uvec magnitudes, uvec signs, int quad, uint8_t zero) {
    bvec negative = (bvec)((bvec)flags_of(signs, quad, 0) != 0);
    return (uvec)(((bvec)magnitudes ^ negative) - negative + zero);
}

/* A word holds seven of each eight signs, and the subscale. The eighth makes their parity even. */
INLINE void decode_iq3_xxs(Decoded *out, Encoded in, int b) {
    uvec word = word_at(in, 66, b), signs = {0};
    out->scales[0] = f16_at(in, 0) * (to_floats(word >> 28) + 0.5f) * 0.5f;
    UNROLLED_FOR (int i = 0; i < 4; i++) signs |= word << i & 0x7fu << 8 * i;
    uvec parities = signs;
    UNROLLED_FOR (int distance = 4; distance > 0; distance /= 2) parities ^= parities >> distance;
    signs |= moved(parities, 0, 1, 7);
    UNROLLED_FOR (int q = 0; q < QUADS; q++) {
        uvec indices = bits_at(in, 2 + 8 * b, 8 * q, 8);
        out->quads[q] = signed_quad(look_up_words(in.grid, indices), signs, q, 128);
    }
}

INLINE void decode_iq3_s(Decoded *out, Encoded in, int b) {
    out->scales[0] = f16_at(in, 0) * to_floats(2 * bits_at(in, 106, 4 * b, 4) + 1);
    uvec signs = word_at(in, 74, b), ninths = bits_at(in, 66, 8 * b, 8);
    UNROLLED_FOR (int q = 0; q < QUADS; q++) {
        uvec indices = bits_at(in, 2 + 8 * b, 8 * q, 8) | (ninths << (8 - q) & 0x100);
        out->quads[q] = signed_quad(look_up_words(in.grid, indices), signs, q, 16);
    }
}

/* Decodes block `b` of a super-block. A type that stores each block alone ignores `b`. */
INLINE void decode(Decoded *out, Encoding encoding, Encoded in, int b) {
    Form form = FORMS[ENCODINGS[encoding].form];
    switch (encoding) {
    case Q4_0:
    case Q4_1:
    case Q5_0:
    case Q5_1:
        decode_nibbles(out, in, form);
        break;
    case Q8_0:
        decode_q8_0(out, in);
        break;
    case MXFP4:
        decode_mxfp4(out, in);
        break;
    case IQ4_NL:
        decode_iq4_nl(out, in);
        break;
    case Q2_K:
        decode_q2_k(out, in, b);
        break;
    case Q3_K:
        decode_q3_k(out, in, b);
        break;
    case Q4_K:
    case Q5_K:
        decode_q4_k_or_q5_k(out, in, b, form.bits);
        break;
    case Q6_K:
        decode_q6_k(out, in, b);
        break;
    case IQ3_XXS:
        decode_iq3_xxs(out, in, b);
        break;
    case IQ3_S:
        decode_iq3_s(out, in, b);
        break;
    case IQ4_XS:
        decode_iq4_xs(out, in, b);
        break;
    }
}
