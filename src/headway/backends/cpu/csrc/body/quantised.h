/* The matmul with quantised weights, whose inputs are rounded to blocks of 8-bit values.
 *
 * A block of a panel's weights is unpacked once and then serves every row of a tile, so the rows'
 * sums are in memory. Within a block, sums are exact integers.
 */
#pragma once

enum {
    QUADS = BLOCK / 4, /* a quad is the four inputs in one lane */
    BLOCKS_AHEAD = 4,
    MAX_DIGITS = DOTS_QUADS ? 1 : 2,
};

/* BLOCK inputs, quantised. */
typedef struct {
    int8_t values[MAX_DIGITS][BLOCK];
    float scale, sum;
    int32_t minus_sums[2]; /* of all the values, and of the first half */
} InputBlock;

_Static_assert(sizeof(InputBlock) <= BLOCK * sizeof(float), "blocks must fit in rows");

/* Blocks lie in a Rows' memory as (rows / BLOCK_ROWS, inputs / BLOCK, BLOCK_ROWS). */
INLINE InputBlock *blocks_at(Rows rows, int row) {
    return (InputBlock *)row_at(rows, row - row % BLOCK_ROWS) + row % BLOCK_ROWS;
}

/* Without DOTS_QUADS, products are first summed in 16 bits, and two products of full bytes could
 * overflow that. So for 8-bit weights, each input is split into a low and a high digit of base 16,
 * both from -8 to 8. A whole block's sum for one digit then fits. */
INLINE int digits_for(int bits) { return bits == 8 ? MAX_DIGITS : 1; }

static void quantise_block(InputBlock *restrict out, const float *restrict x, int digits) {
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
        int32_t value = (int8_t)bits[i], high = digits > 1 ? (value + 8) >> 4 : 0;
        out->values[MAX_DIGITS - 1][i] = (int8_t)high;
        out->values[0][i] = (int8_t)(value - high * 16);
        sums += i < BLOCK / 2 ? value : value * 0x10000;
    }
    int32_t first = (int16_t)sums, second = (sums - first) / 0x10000;
    out->scale = largest / INT8_MAX; /* integers cannot hold NaN, so the scale passes it on */
    out->sum = (float)(first + second);
    out->minus_sums[0] = -first - second;
    out->minus_sums[1] = -first;
}

/* One block of a panel, ready to multiply. */
typedef struct {
    uvec quads[QUADS][PANEL_VECS];
    vec scales[PANEL_VECS];
    vec seconds[PANEL_VECS]; /* the offsets, or with 6 bits the second half's scales */
} Unpacked;

INLINE uvec shifted_left(uvec v, int places) { return places < 0 ? v >> -places : v << places; }

INLINE void unpack_values(Unpacked *out, int bits, const char *at, size_t plane_bytes) {
    UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++) {
        uvec planes[8];
        UNROLLED_FOR (int p = 0; p < bits; p++) {
            const char *words = at + p * plane_bytes + j * sizeof(vec);
            if (j * sizeof(vec) % 64 == 0) __builtin_prefetch(words + BLOCKS_AHEAD * PANEL * 4);
            planes[p] = (uvec)load(words);
        }
        UNROLLED_FOR (int q = 0; q < QUADS; q++) {
            uvec quad = planes[q % 4] >> q / 4 * 4 & 0x0f0f0f0f;
            if (bits == 5) quad |= shifted_left(planes[4], 4 - q) & 0x10101010;
            if (bits == 6) quad |= shifted_left(planes[4 + q / 4], 4 - q % 4 * 2) & 0x30303030;
            out->quads[q][j] = bits == 8 ? planes[q] : quad;
        }
    }
}

/* `index` counts blocks from the matrix's first. */
INLINE void unpack_scales(Unpacked *out, int bits, bool has_offsets, const Matrix *w,
                          size_t index) {
    bool has_subscales = bits == 6 || (has_offsets && w->subscales);
    size_t count = (size_t)(1 + has_offsets) * PANEL;
    const half *scales = w->scales + (has_subscales ? index / (SUPERBLOCK / BLOCK) : index) * count;
    UNROLLED_FOR (size_t c = 0; c < count; c += PANEL)
        __builtin_prefetch(scales + BLOCKS_AHEAD * count + c);
    if (has_subscales) __builtin_prefetch(w->subscales + (index + BLOCKS_AHEAD) * 2 * PANEL);
    UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++) {
        out->scales[j] = load_f16(scales + j * LANES);
        out->seconds[j] = load_f16(scales + has_offsets * PANEL + j * LANES);
        if (!has_subscales) continue;
        const int8_t *subscales = w->subscales + index * 2 * PANEL + j * LANES;
        out->scales[j] *= load_i8(subscales);
        out->seconds[j] *= load_i8(subscales + PANEL);
    }
}

INLINE uvec quad_at(const InputBlock *x, int digit, int quad) {
    uint32_t word;
    memcpy(&word, x->values[digit] + quad * 4, sizeof word);
    return word + (uvec){0};
}

/* Adds the products of the `count` quads from `first` on, for each of `rows` rows. */
INLINE void add_quads(ivec sums[][PANEL_VECS], int rows, int bits, const Unpacked *w,
                      const InputBlock *const x[], int first, int count) {
#if DOTS_QUADS
    UNROLLED_FOR (int q = first; q < first + count; q++)
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
                sums[r][j] = dot_quad(w->quads[q][j], quad_at(x[r], 0, q), sums[r][j]);
#else
    const int digits = digits_for(bits);
    const int run = bits == 8 ? QUADS : 128 >> bits; /* the most that cannot overflow */
    UNROLLED_FOR (int start = first; start < first + count; start += run) {
        svec pairs[ROWS_AT_ONCE * MAX_DIGITS][PANEL_VECS]; /* for each digit of each row */
        UNROLLED_FOR (int q = start; q < start + run; q++)
            UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
                UNROLLED_FOR (int n = 0; n < rows * digits; n++) {
                    uvec weights = w->quads[q][j], inputs = quad_at(x[n / digits], n % digits, q);
                    pairs[n][j] = q == start ? multiply_pair(weights, inputs)
                                             : dot_pair(weights, inputs, pairs[n][j]);
                }
        UNROLLED_FOR (int n = 0; n < rows * digits; n++)
            UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
                sums[n / digits][j] += widen_pairs(pairs[n][j], n % digits ? 16 : 1);
    }
#endif
}

INLINE void add_block(float out[][PANEL], int rows, int bits, bool has_offsets, const Unpacked *w,
                      const InputBlock *const first_blocks[], size_t offset) {
    const InputBlock *x[ROWS_AT_ONCE];
    UNROLLED_FOR (int r = 0; r < rows; r++) x[r] = first_blocks[r] + offset;
    const int halves = bits == 6 ? 2 : 1, zero = has_offsets ? 0 : 1 << (bits - 1);
    vec y[ROWS_AT_ONCE][PANEL_VECS];
    UNROLLED_FOR (int h = 0; h < halves; h++) {
        ivec sums[ROWS_AT_ONCE][PANEL_VECS];
        UNROLLED_FOR (int r = 0; r < rows; r++) {
            ivec whole = x[r]->minus_sums[0] + (ivec){0}, first = x[r]->minus_sums[1] + (ivec){0};
            ivec start = (halves == 1 ? whole : h ? whole - first : first) * zero;
            UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++) sums[r][j] = start;
        }
        add_quads(sums, rows, bits, w, x, h * QUADS / halves, QUADS / halves);
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++) {
                vec sum = __builtin_convertvector(sums[r][j], vec);
                y[r][j] = h ? multiply_add(sum, w->seconds[j], y[r][j]) : sum * w->scales[j];
            }
    }
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++) {
            if (has_offsets) y[r][j] = multiply_add(splat(x[r]->sum), w->seconds[j], y[r][j]);
            float *total = &out[r][j * LANES];
            store(total, multiply_add(y[r][j], splat(x[r]->scale), load(total)));
        }
}

INLINE void multiply_blocks(float out[restrict][PANEL], int bits, bool has_offsets,
                            const Matrix *matrix, int panel, const InputBlock *const x[],
                            int rows) {
    const Matrix w = *matrix;
    const int at_once = ceil_div(ROWS_AT_ONCE, digits_for(bits));
    size_t blocks = (size_t)w.inputs / BLOCK, plane_bytes = (size_t)w.outputs * blocks * 4;
    memset(out, 0, (size_t)rows * sizeof *out);
    for (size_t index = panel * blocks; index < (panel + 1) * blocks; index++) {
        size_t offset = (index - panel * blocks) * BLOCK_ROWS;
        Unpacked block;
        unpack_values(&block, bits, w.data + index * PANEL * 4, plane_bytes);
        unpack_scales(&block, bits, has_offsets, &w, index);
        int r = 0;
        for (; r + at_once <= rows; r += at_once)
            add_block(out + r, at_once, bits, has_offsets, &block, x + r, offset);
        for (; r < rows; r++) add_block(out + r, 1, bits, has_offsets, &block, x + r, offset);
    }
}

/* One panel of x W', for up to BLOCK_ROWS rows. */
__attribute__((noinline)) static void multiply_quantised(float out[][PANEL], const Matrix *w,
                                                         int panel, const InputBlock *const x[],
                                                         int rows) {
    if (w->bits == 8 && rows == 1) { /* with constant rows, the block stays in registers */
        multiply_blocks(out, 8, false, w, panel, x, 1);
        return;
    }
    UNROLLED_FOR (int bits = 4; bits <= 8; bits++)
        UNROLLED_FOR (int has_offsets = 0; has_offsets <= (bits < 6); has_offsets++)
            if (bits != 7 && bits == w->bits && has_offsets == w->has_offsets)
                multiply_blocks(out, bits, has_offsets, w, panel, x, rows);
}
