/* The matrix product. */
#pragma once

enum { FETCH_DISTANCE = 256 }; /* in bytes */

INLINE void multiply_tile(int rows, Type type, float out[][PANEL], Rows x, int first, Strips w,
                          int depth) {
    /* Few rows leave registers for the whole panel, and need it to hide the latency of a sum. */
    const int strips = rows * 2 <= TILE_ROWS * TILE_STRIPS ? 2 : 1;
    const float *inputs[TILE_ROWS];
    UNROLLED_FOR (int r = 0; r < rows; r++) inputs[r] = row_at(x, first + r);
    w.group_stride = pair_bytes(type);

    for (int s = 0; s < PANEL / STRIP; s += strips, w.at[0] = w.at[1]) {
        Sums sums;
        clear(&sums, rows, strips);
        accumulate(&sums, rows, strips, type, inputs, w, (size_t)depth / GROUP * GROUP);
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int j = 0; j < strips * STRIP_VECS; j++)
                store(&out[r][s * STRIP + j * LANES], sums.v[r][j]);
    }
}

/* Out of line, so that nothing else competes with the inner loops for registers. */
__attribute__((noinline)) static void multiply(float out[][PANEL], const Product *job, int first,
                                               int rows, const Strips *w) {
    UNROLLED_FOR (Type type = BF16; type <= F32; type++)
        if (type == job->w->type)
            WITH_CONSTANT_ROWS(rows, multiply_tile, type, out, job->x, first, *w, job->w->inputs);
}

static void finish_row(const Product *job, int row, int panel, float sums[PANEL]) {
    if (job->bias)
        UNROLLED_FOR (int c = 0; c < PANEL; c += LANES)
            store(sums + c, load(sums + c) + load(job->bias + panel * PANEL + c));
    if (job->finish == ACTIVATE) {
        UNROLLED_FOR (int c = 0; c < PANEL; c += LANES)
            put(job->out, row, panel * PANEL + c, activate(job->activation, load(sums + c)));
        return;
    }
    if (job->finish == GATE) {
        UNROLLED_FOR (int c = 0; c < STRIP; c += LANES) {
            vec gate = activate(job->activation, load(sums + c));
            put(job->out, row, panel * STRIP + c, gate * load(sums + STRIP + c));
        }
        return;
    }
    float *out = row_at(job->out, row) + panel * PANEL;
    UNROLLED_FOR (int c = 0; c < PANEL; c += LANES)
        store(out + c, job->finish == ADD ? load(out + c) + load(sums + c) : load(sums + c));
}

static void product(const void *argument, int item, int thread) {
    (void)thread;
    const Product *job = argument;
    int panels = job->w->outputs / PANEL, panel = item % panels;
    int row = item / panels * job->block_rows, end = min(row + job->block_rows, job->rows);
    int tiles = ceil_div(end - row, TILE_ROWS);

    ptrdiff_t pair = (ptrdiff_t)pair_bytes(job->w->type), groups = job->w->inputs / GROUP;
    ptrdiff_t run = groups * pair, plane = panels * run;
    const char *first = job->w->data + panel * run;
    /* Only the first tile finds its weights in memory. So that memory stays busy while the rest
     * compute, several tiles share the fetching of the next panel, each at a part of the pace. */
    ptrdiff_t pace = ceil_div((int)pair, tiles);
    Strips w = {
        .at = {first, first + plane * (GROUP / 2)},
        .pair_stride = (size_t)plane,
        .ahead = tiles == 1 ? FETCH_DISTANCE : run,
        .gain = pace - pair,
    };
    for (; tiles > 0; tiles--, w.ahead += groups * pace) {
        int rows = ceil_div(end - row, tiles);
        _Alignas(64) float sums[TILE_ROWS][PANEL];
        multiply(sums, job, row, rows, &w);
        for (int r = 0; r < rows; r++) finish_row(job, row++, panel, sums[r]);
    }
}
