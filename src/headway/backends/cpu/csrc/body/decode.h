/* Decodes GGUF's quantised types exactly, into the forms that encodings.h defines.
 *
 * Each lane is one output, and holds a field of its block, as matrix.h lays them out. Every type
 * keeps the bits of four consecutive weights, a quad, in the four bytes of a word or in one index.
 * So a few shifts and masks give a quad in each lane, which is what the dot products take.
 */
#pragma once

enum { QUADS = BLOCK / 4 };

/* One block of LANES outputs. */
typedef uvec Values[QUADS];
typedef struct {
    vec scales[2], offsets[2]; /* for each part of the block */
    vec scaled_bias;           /* what cancels the sums' bias, if they have one */
} Scales;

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

/* Extends the sign. */
INLINE uvec byte_at(Encoded in, int offset) {
    return load_i8(in.strip + offset * STRIP + in.column);
}

/* `count` bits from bit `first` on, in the words that start at `offset`. */
INLINE uvec bits_at(Encoded in, int offset, unsigned first, int count) {
    return word_at(in, offset, first / 32) >> first % 32 & ((1u << count) - 1);
}

INLINE vec to_floats(uvec integers) { return __builtin_convertvector((ivec)integers, vec); }

/* In each byte, moves `count` bits from place `from` to place `to`, and clears the others. */
INLINE uvec moved(uvec words, int from, int count, int to) {
    uvec shifted = from < to ? words << (to - from) : words >> (from - to);
    return shifted & ((1u << count) - 1) * 0x01010101 << to;
}

/* ---- Scales. Block b of a super-block multiplies the scale by its own subscale ---- */

/* 2^(exponent - 128), which for the two lowest exponents is denormal. */
INLINE vec mxfp4_scale(uvec exponents) {
    return choose((ivec)exponents < 2, (vec)((exponents + 1) << 21), (vec)((exponents - 1) << 23));
}

/* A low nibble and two high bits, for each of the sixteen halves. */
INLINE vec q3_k_subscale(Encoded in, unsigned i) {
    uvec low = bits_at(in, 96, i % 8 * 8 + i / 8 * 4, 4);
    return to_floats((low | bits_at(in, 104, i % 4 * 8 + i / 4 * 2, 2) << 4) - 32);
}

/* Two words hold the first four subscales of the scale and of the offset. Their spare bits, above
 * the nibbles of the third word, make the last four. */
INLINE vec q4_k_subscale(Encoded in, int which, unsigned b) {
    uvec firsts = word_at(in, 4, which), nibbles = word_at(in, 4, 2);
    uvec four = b < 4 ? firsts : moved(nibbles, 4 * which, 4, 0) | moved(firsts, 6, 2, 4);
    return to_floats(four >> b % 4 * 8 & 63);
}

INLINE vec iq4_xs_subscale(Encoded in, unsigned b) {
    uvec high = byte_at(in, 2 + b / 4) >> b % 4 * 2 & 3;
    return to_floats((bits_at(in, 4, 4 * b, 4) | high << 4) - 32);
}

INLINE vec decode_scale(Encoding encoding, Encoded in, unsigned b, int part) {
    switch (encoding) {
    case MXFP4:
        return mxfp4_scale(byte_at(in, 0) & 0xff);
    case Q2_K:
        return f16_at(in, 80) * to_floats(bits_at(in, 0, 16 * b + 8 * part, 4));
    case Q3_K:
        return f16_at(in, 108) * q3_k_subscale(in, 2 * b + part);
    case Q4_K:
    case Q5_K:
        return f16_at(in, 0) * q4_k_subscale(in, 0, b);
    case Q6_K:
        return f16_at(in, 208) * to_floats(byte_at(in, 192 + 2 * b + part));
    case IQ3_XXS:
        return f16_at(in, 0) * (to_floats(word_at(in, 66, b) >> 28) + 0.5f);
    case IQ3_S:
        return f16_at(in, 0) * to_floats(2 * bits_at(in, 106, 4 * b, 4) + 1);
    case IQ4_XS:
        return f16_at(in, 0) * iq4_xs_subscale(in, b);
    default:
        return f16_at(in, 0);
    }
}

INLINE vec decode_offset(Encoding encoding, Encoded in, unsigned b, int part) {
    switch (encoding) {
    case Q2_K:
        return -f16_at(in, 82) * to_floats(bits_at(in, 0, 16 * b + 8 * part + 4, 4));
    case Q4_K:
    case Q5_K:
        return -f16_at(in, 2) * q4_k_subscale(in, 1, b);
    default:
        return f16_at(in, 2);
    }
}

/* ---- Values ---- */

/* Each block has `count` words, whose bytes hold `count` bits of each quad in turn. Returns those
 * of one quad of block `b`, at `place` in each byte. */
INLINE uvec bits_of(Encoded in, int offset, int count, unsigned b, int quad, int place) {
    uvec words = word_at(in, offset, b * count + quad % count);
    return moved(words, quad - quad % count, count, place);
}

INLINE uvec nibbles_of(Encoded in, int offset, unsigned b, int quad) {
    return bits_of(in, offset, 4, b, quad, 0);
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

/* Twice the values of the E2M1 floats, plus 16. */
static const uint8_t MXFP4_LEVELS[16] = {16, 17, 18, 19, 20, 22, 24, 28,
                                         16, 15, 14, 13, 12, 10, 8,  4};
/* The levels of both IQ4 types, plus 128. */
static const uint8_t IQ4_LEVELS[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                       129, 141, 153, 166, 181, 197, 217, 241};

/* The magnitudes of each IQ3 type, and then their negatives: half of IQ3_XXS's plus 32, and IQ3_S's
 * plus 16. */
static const uint8_t IQ3_XXS_LEVELS[16] = {34, 38, 42, 46, 50, 54, 58, 63,
                                           30, 26, 22, 18, 14, 10, 6,  1};
static const uint8_t IQ3_S_LEVELS[16] = {17, 19, 21, 23, 25, 27, 29, 31, 15, 13, 11, 9, 7, 5, 3, 1};

/* In the IQ3 types a quad is four signs and an index into the grid, which ranks four magnitudes.
 * Returns the quad's places in the type's levels.
 *
 * The indices of quads 0 and 2 of a word make the halves of a lane, and so do those of 1 and 3. */
INLINE uvec iq3_quad(Encoding encoding, Encoded in, unsigned b, int quad, uvec signs) {
    uvec indices = word_at(in, 2 + 8 * b, quad / 4) >> quad % 2 * 8 & 0x00ff00ff;
    if (encoding == IQ3_S) {
        uvec ninths = bits_at(in, 66, 8 * b, 8) >> (quad & ~2);
        indices |= (ninths << 8 | ninths << 22) & 0x01000100;
    }
    uvec ranks = look_up_quad(in.grid, ENCODINGS[encoding].grid_size, indices, quad & 2);
    return ranks | flags_of(signs, quad, 3);
}

/* A word holds seven of each eight signs. The eighth makes their parity even. */
INLINE uvec iq3_xxs_signs(Encoded in, unsigned b) {
    uvec word = word_at(in, 66, b), signs = {0};
    UNROLLED_FOR (int i = 0; i < 4; i++) signs |= word << i & 0x7fu << 8 * i;
    uvec parities = signs;
    UNROLLED_FOR (int distance = 4; distance > 0; distance /= 2) parities ^= parities >> distance;
    return signs | moved(parities, 0, 1, 7);
}

/* The nibbles of each four blocks of Q6_K are stored in the order 0, 2, 1, 3. */
INLINE unsigned q6_k_order(unsigned b) { return (b & 4) | (b & 1) << 1 | (b & 2) >> 1; }

/* Quad `q` of block `b` of a super-block. A type that stores each block alone ignores `b`. */
INLINE uvec decode_quad(Encoding encoding, Encoded in, unsigned b, int q) {
    switch (encoding) {
    case Q4_0:
        return nibbles_of(in, 2, 0, q);
    case Q4_1:
        return nibbles_of(in, 4, 0, q);
    case Q5_0:
        return nibbles_of(in, 6, 0, q) | flags_of(word_at(in, 2, 0), q, 4);
    case Q5_1:
        return nibbles_of(in, 8, 0, q) | flags_of(word_at(in, 4, 0), q, 4);
    case Q8_0:
        return word_at(in, 2, q) ^ 0x80808080;
    case MXFP4:
        return look_up_bytes(MXFP4_LEVELS, nibbles_of(in, 1, 0, q));
    case IQ4_NL:
        return look_up_bytes(IQ4_LEVELS, nibbles_of(in, 2, 0, q));
    case Q2_K:
        return bits_of(in, 16, 2, b, q, 0);
    case Q3_K:
        return bits_of(in, 32, 2, b, q, 0) | bits_of(in, 0, 1, b, q, 2);
    case Q4_K:
        return nibbles_of(in, 16, b, q);
    case Q5_K:
        return nibbles_of(in, 48, b, q) | bits_of(in, 16, 1, b, q, 4);
    case Q6_K:
        return nibbles_of(in, 0, q6_k_order(b), q) | bits_of(in, 128, 2, b, q, 4);
    case IQ3_XXS:
        return look_up_bytes(IQ3_XXS_LEVELS, iq3_quad(IQ3_XXS, in, b, q, iq3_xxs_signs(in, b)));
    case IQ3_S:
        return look_up_bytes(IQ3_S_LEVELS, iq3_quad(IQ3_S, in, b, q, word_at(in, 74, b)));
    case IQ4_XS:
        return look_up_bytes(IQ4_LEVELS, nibbles_of(in, 8, b, q));
    }
    __builtin_unreachable();
}
