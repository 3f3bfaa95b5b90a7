/* Matrix multiplication, over weights in the layout that matrix.h defines. */
#pragma once

enum { PREFETCH_DISTANCE = 256 }; /* in bytes */

INLINE void multiply_tile(int rows, Type type, float out[][PANEL], const Matmul *job, int first,
                          Strips w) {
    /* With few rows the whole panel fits in registers, and hides the latency of each sum. */
    const int strips = rows * 2 <= TILE_ROWS * TILE_STRIPS ? 2 : 1;
    const float *inputs[TILE_ROWS];
    UNROLLED_FOR (int r = 0; r < rows; r++) inputs[r] = row_at(job->x, x_row(job, first + r));
    w.group_stride = pair_bytes(type);

    for (int s = 0; s < PANEL / STRIP; s += strips, w.at[0] = w.at[1]) {
        Sums sums;
        clear(&sums, rows, strips);
        accumulate(&sums, rows, strips, type, inputs, w, (size_t)job->w->inputs / GROUP * GROUP);
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int j = 0; j < strips * STRIP_VECS; j++)
                store(&out[r][s * STRIP + j * LANES], sums.v[r][j]);
    }
}

/* Out of line, so that nothing else competes with the inner loops for registers. */
__attribute__((noinline)) static void multiply(float out[][PANEL], const Matmul *job, int first,
                                               int rows, const Strips *w) {
    UNROLLED_FOR (Type type = BF16; type <= (DOTS_I16 ? I16 : F32); type++)
        if (type == job->w->type)
            WITH_CONSTANT_ROWS(rows, multiply_tile, type, out, job, first, *w);
}

/* LANES columns of x W' + bias, starting at `column`, from their raw sums. */
INLINE vec linear_output(const Matmul *job, int row, int column, const float *sums) {
    vec y = load(sums);
    if (DOTS_I16 && job->w->type == I16)
        y = __builtin_convertvector((ivec)y, vec) * *scale_at(job->x, x_row(job, row)) *
            load(job->w->i16_scales + column);
    return job->bias ? y + load(job->bias + column) : y;
}

/* The clamps are comparisons, so that they pass NaN on. */
INLINE vec join(const Matmul *job, vec gate, vec up) {
    if (job->activation != CLAMPED_SWIGLU) return activate(job->activation, gate) * up;
    vec limit = splat(job->limit);
    gate = choose(gate > limit, limit, gate);
    up = choose(up > limit, limit, choose(up < -limit, -limit, up));
    return gate / (1.0f + exponential(gate * -job->alpha)) * (up + 1.0f);
}

/* Applies the epilogue to one row of one panel. */
INLINE void write_row(const Matmul *job, int row, int panel, const float sums[PANEL]) {
    vec y[PANEL_VECS];
    UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
        y[j] = linear_output(job, row, panel * PANEL + j * LANES, sums + j * LANES);
    if (job->epilogue == GATE) {
        UNROLLED_FOR (int j = 0; j < STRIP_VECS; j++)
            put(job->out, row, panel * STRIP + j * LANES, join(job, y[j], y[STRIP_VECS + j]));
    } else if (job->epilogue == JOIN) {
        float *out = row_at(job->out, row) + panel * PANEL;
        UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
            store(out + j * LANES, join(job, load(out + j * LANES), y[j]));
    } else if (job->epilogue == ACTIVATE) {
        UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++) y[j] = activate(job->activation, y[j]);
        UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
            put(job->out, row, panel * PANEL + j * LANES, y[j]);
    } else {
        float *out = row_at(job->out, row) + panel * PANEL;
        bool adds = job->epilogue == ADD;
        UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++) y[j] *= job->scale;
        UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
            store(out + j * LANES, adds ? load(out + j * LANES) + y[j] : y[j]);
    }
}

/* A tile's outputs lie a row apart, which no prefetcher follows. */
INLINE void prefetch_outputs(const Matmul *job, int first, int rows, int panel) {
    int columns = job->epilogue == GATE ? STRIP : PANEL;
    for (int r = 0; r < rows && !job->out.narrow; r++)
        for (int c = 0; c < columns; c += STRIP)
            __builtin_prefetch(row_at(job->out, first + r) + panel * columns + c, 1);
}

static void quantised_item(const Matmul *job, int panel, int row, int end) {
    while (row < end) {
        bool is_crossed = job->w->is_crossed && end - row >= ROWS_TO_CROSS;
        int rows = min(end - row, is_crossed ? CROSSED_ROWS_PER_DECODE : ROWS_PER_DECODE);
        vec sums[CROSSED_ROWS_PER_DECODE][PANEL_VECS];
        prefetch_outputs(job, row, rows, panel);
        const char *x[CROSSED_ROWS_PER_DECODE];
        for (int r = 0; r < rows; r++) x[r] = (char *)row_at(job->x, x_row(job, row + r));
        (is_crossed ? multiply_crossed : multiply_quantised)(sums, job->w, panel, x, rows);
        for (int r = 0; r < rows; r++) write_row(job, row++, panel, (float *)sums[r]);
    }
}

static void plain_item(const Matmul *job, int panel, int row, int end) {
    int tiles = ceil_div(end - row, TILE_ROWS);

    ptrdiff_t pair = (ptrdiff_t)pair_bytes(job->w->type), groups = job->w->inputs / GROUP;
    ptrdiff_t run = groups * pair, plane = job->w->outputs / PANEL * run;
    const char *first = job->w->data + panel * run;
    /* Only the first tile reads this panel from memory; the rest find it in the cache. To keep
     * memory busy meanwhile, each tile prefetches an equal part of the next panel. */
    ptrdiff_t pace = ceil_div((int)pair, tiles);
    Strips w = {
        .at = {first, first + plane * (GROUP / 2)},
        .pair_stride = (size_t)plane,
        .ahead = tiles == 1 ? PREFETCH_DISTANCE : run,
        .ahead_step = pace - pair,
    };
    for (; tiles > 0; tiles--, w.ahead += groups * pace) {
        int rows = ceil_div(end - row, tiles);
        _Alignas(64) float sums[TILE_ROWS][PANEL];
        prefetch_outputs(job, row, rows, panel);
        multiply(sums, job, row, rows, &w);
        for (int r = 0; r < rows; r++) write_row(job, row++, panel, sums[r]);
    }
}

static void matmul(const void *argument, int item, int thread) {
    const Matmul *job = argument;
    int panels = job->w->outputs / PANEL, row = item / panels * job->block_rows;
    int end = min(row + job->block_rows, job->rows);
    (job->w->type == QUANTISED ? quantised_item : plain_item)(job, item % panels, row, end);
}

static void convert_row(const ConvertJob *job, int row) {
    const float *x = row_at(job->x, row);
    int width = job->w->inputs;
    if (job->w->type == QUANTISED) {
        quantise_row((char *)row_at(job->out, row), x, job->w);
        if (job->w->is_crossed) add_cross_terms((char *)row_at(job->out, row), job->w);
        return;
    }
#if DOTS_I16
    float inverse = I16_LENGTH * inverse_rms(x, 0, width, 1, 1e-30f);
    for (int c = 0; c < width; c += LANES)
        store_i16((half *)row_at(job->out, row) + c, load(x + c) * inverse);
    *scale_at(job->out, row) = 1.0f / inverse; /* integers cannot hold NaN, so this passes it on */
#else
    for (int c = 0; c < width; c += LANES) put(job->out, row, c, load(x + c));
#endif
}

static void convert(const void *argument, int item, int thread) {
    const ConvertJob job = *(const ConvertJob *)argument;
    for (int row = item * ROWS_PER_ITEM; row < min((item + 1) * ROWS_PER_ITEM, job.rows); row++)
        convert_row(&job, row);
}
