/* The tile of the quantised matmul for NEON, where a panel is eight vectors wide.
 *
 * dot_lane takes its inputs from one lane of a register, so two registers hold a row's block. The
 * tile's rows stay in registers, and the panel's vectors pass them one at a time.
 */
#pragma once

INLINE void add_vector(vec totals[][PANEL_VECS], int rows, Form form, WeightBlock w,
                       const Scales *s, const InputBlock x[], uvec values[][QUADS / LANES], int j) {
    const int quads = QUADS / form.parts;
    const bool is_corrected = !form.has_offsets && !is_signed(form);
    vec y[ROWS_AT_ONCE] = {0};
    UNROLLED_FOR (int h = 0; h < form.parts; h++) {
        ivec sums[ROWS_AT_ONCE];
        UNROLLED_FOR (int r = 0; r < rows; r++) {
            sums[r] = bias_of(w.encoding);
            if (is_corrected) sums[r] += correction(&x[r], form.bits, form.parts, h);
        }
        UNROLLED_FOR (int q = h * quads; q < (h + 1) * quads; q++)
            UNROLLED_FOR (int r = 0; r < rows; r++)
                sums[r] = dot_lane(weight_quad(w, j, q), values[r][q / LANES], q % LANES, sums[r]);
        UNROLLED_FOR (int r = 0; r < rows; r++)
            y[r] = add_part(y[r], sums[r], h, w.encoding, s, &x[r]);
    }
    UNROLLED_FOR (int r = 0; r < rows; r++)
        totals[r][j] = multiply_add(y[r], splat(x[r].scale), totals[r][j]);
}

/* Adds the products of block `b` of each of `rows` rows with one block of a panel. */
INLINE void add_block(vec totals[][PANEL_VECS], int rows, Form form, WeightBlock w,
                      const Scales s[PANEL_VECS], const char *const inputs[], int b) {
    const size_t bytes = input_block_bytes(1);
    InputBlock x[ROWS_AT_ONCE]; /* copies, or each store to `totals` would have them read again */
    uvec values[ROWS_AT_ONCE][QUADS / LANES];
    UNROLLED_FOR (int r = 0; r < rows; r++) {
        const InputBlock *block = (const InputBlock *)(inputs[r] + b * bytes);
        __builtin_prefetch(inputs[r] + (b + INPUTS_AHEAD) * bytes);
        x[r] = *block;
        UNROLLED_FOR (int i = 0; i < QUADS / LANES; i++)
            values[r][i] = (uvec)load(block->values[0] + i * sizeof(uvec));
    }
    if (w.values) {
        ROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
            add_vector(totals, rows, form, w, &s[j], x, values, j);
    } else { /* one row, whose totals stay in registers too */
        UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
            add_vector(totals, rows, form, w, &s[j], x, values, j);
    }
}
