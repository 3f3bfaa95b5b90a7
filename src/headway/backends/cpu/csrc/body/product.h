/* The matrix product. */
#pragma once

INLINE void multiply_tile(int rows, Type type, float out[][PANEL], Rows x, int first,
                          const char *panel, int depth, Ahead *ahead) {
    /* Few rows leave registers for the whole panel, and need it to hide the latency of a sum. */
    const int strips = rows * 2 <= TILE_ROWS * TILE_STRIPS ? 2 : 1;
    const size_t strip_bytes = (size_t)depth * STRIP * type_size(type);
    const float *inputs[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) inputs[r] = row_at(x, first + r);

    for (int s = 0; s < PANEL / STRIP; s += strips) {
        const char *strip[] = {panel + s * strip_bytes, panel + strip_bytes};
        Sums sums;
        clear(&sums, rows, strips);
        accumulate(&sums, rows, strips, type, inputs, strip, (size_t)depth, ahead);
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int j = 0; j < strips * STRIP_VECS; j++)
                store(&out[r][s * STRIP + j * LANES], sums.v[r][j]);
    }
}

/* Out of line, so that nothing else competes with the inner loops for registers. */
__attribute__((noinline)) static Ahead multiply(float out[][PANEL], const Product *job, int first,
                                                int rows, const char *panel, Ahead ahead) {
    const Matrix *w = job->w;
    UNROLL for (Type type = BF16; type <= F32; type++)
        if (type == w->type)
            WITH_CONSTANT_ROWS(rows, multiply_tile, type, out, job->x, first, panel, w->inputs, &ahead);
    return ahead;
}

static void finish_row(const Product *job, int row, int panel, const float sums[PANEL]) {
    if (job->finish == GATE) {
        UNROLL for (int c = 0; c < STRIP; c += LANES) {
            vec gate = activate(job->activation, load(sums + c));
            put(job->out, row, panel * STRIP + c, gate * load(sums + STRIP + c));
        }
        return;
    }
    float *out = row_at(job->out, row) + panel * PANEL;
    UNROLL for (int c = 0; c < PANEL; c += LANES)
        store(out + c, job->finish == ADD ? load(out + c) + load(sums + c) : load(sums + c));
}

/* The weights that this thread will most likely read after `item`. */
static const char *upcoming_panel(const Product *job, int item, int thread) {
    int panels = job->w->outputs / PANEL;
    int items = panels * ceil_div(job->rows, job->block_rows);
    if (item + 1 != pool_share(items, thread + 1, job->threads))
        return job->w->data + (size_t)((item + 1) % panels) * panel_bytes(job->w);
    int first = pool_share(job->next->outputs / PANEL, thread, job->threads);
    return job->next->data + (size_t)first * panel_bytes(job->next);
}

static void product(const void *argument, int item, int thread) {
    const Product *job = argument;
    int panels = job->w->outputs / PANEL, panel = item % panels;
    int row = item / panels * job->block_rows, end = min(row + job->block_rows, job->rows);
    const char *weights = job->w->data + (size_t)panel * panel_bytes(job->w);

    /* The tiles fetch the next panel between them, so memory stays busy while they compute. */
    int tiles = ceil_div(end - row, TILE_ROWS);
    Ahead ahead = {upcoming_panel(job, item, thread), (size_t)ceil_div(64, tiles)};
    for (; tiles > 0; tiles--) {
        int rows = ceil_div(end - row, tiles);
        _Alignas(64) float sums[TILE_ROWS][PANEL];
        ahead = multiply(sums, job, row, rows, weights, ahead);
        for (int r = 0; r < rows; r++) finish_row(job, row++, panel, sums[r]);
    }
}
