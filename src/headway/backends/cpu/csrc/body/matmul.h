/* Matrix multiplication, over weights in the layout that matrix.h defines. */
#pragma once

enum { PREFETCH_DISTANCE = 256, I16_PREFETCH_DISTANCE = 1024 }; /* in bytes, of a lone tile */

INLINE void multiply_tile(int rows, Type type, float out[][PANEL], const Matmul *job, int first,
                          Strips w) {
    const int strips = tile_strips(rows);
    const float *inputs[TILE_ROWS];
    UNROLLED_FOR (int r = 0; r < rows; r++) inputs[r] = row_at(job->x, x_row(job, first + r));

    for (int s = 0; s < PANEL / STRIP; s += strips, w.at[0] = w.at[1]) {
        Sums sums;
        clear(&sums, rows, strips);
        accumulate(&sums, rows, strips, type, inputs, w, (size_t)job->w->inputs);
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int j = 0; j < strips * STRIP_VECS; j++)
                store(&out[r][s * STRIP + j * LANES], sums.v[r][j]);
    }
}

/* Out of line, so that nothing else competes with the inner loops for registers. */
__attribute__((noinline)) static void multiply(float out[][PANEL], const Matmul *job, int first,
                                               int rows, const Strips *w) {
    UNROLLED_FOR (Type type = BF16; type <= F32; type++)
        if (type == job->w->type)
            WITH_CONSTANT_ROWS(rows, multiply_tile, type, out, job, first, *w);
}

/* LANES columns of x W' + bias, starting at `column`, from their raw sums. */
INLINE vec linear_output(const Matmul *job, int row, int column, const float *sums) {
    vec y = load(sums);
#if DOTS_I16
    if (job->w->type == I16) {
        if (has_one_scale(job->w))
            y = to_floats((uvec)y) * row_at(job->x, x_row(job, row))[SLICE_SCALE];
        y *= load(job->w->i16_scales + column);
    }
#endif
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
        bool winograd = uses_winograd(job->w) && end - row >= MIN_WINOGRAD_ROWS;
        int rows = min(end - row, winograd ? WINOGRAD_ROWS_PER_DECODE : ROWS_PER_DECODE);
        vec sums[WINOGRAD_ROWS_PER_DECODE][PANEL_VECS];
        prefetch_outputs(job, row, rows, panel);
        const char *x[WINOGRAD_ROWS_PER_DECODE];
        for (int r = 0; r < rows; r++) x[r] = (char *)row_at(job->x, x_row(job, row + r));
        if (winograd) multiply_winograd(sums, job->w, panel, x, rows);
        else multiply_quantised(sums, job->w, panel, x, rows);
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

#if DOTS_I16
/* Sets what tile `t` prefetches. A block's tiles fetch the next slice between them. Few tiles each
 * take a part of every plane. Many take one plane each, which saves their loops instructions. */
INLINE void share_prefetching(SliceTile *tile, int t, int tiles) {
    const int planes = tile_strips(TILE_ROWS) * GROUP / 2, pair = (int)pair_bytes(I16);
    tile->fetches_all = tiles < planes;
    int parts = tile->fetches_all ? tiles : tiles / planes,
        part = tile->fetches_all ? t : t / planes;
    int pace = ceil_div(pair, parts);
    int ahead = SLICE / GROUP * pair + tile->depth / GROUP * part * pace;
    tile->w.ahead = tiles == 1 ? I16_PREFETCH_DISTANCE : ahead;
    if (!tile->fetches_all) tile->w.ahead += t % planes * (ptrdiff_t)tile->w.pair_stride;
    tile->w.ahead_step = pace - pair;
}

/* A slice of the panel stays in the L1 cache while all the rows pass it. */
static void i16_block(const Matmul *job, int panel, int first, int end) {
    int inputs = job->w->inputs, tiles = ceil_div(end - first, TILE_ROWS);
    int fewest = (end - first) / tiles, fuller_tiles = (end - first) % tiles;
    size_t pair = pair_bytes(I16), run = inputs / GROUP * pair,
           plane = job->w->outputs / PANEL * run;
    SliceTile tile = {.slice_stride = job->x.slice_stride, .w.pair_stride = plane};
    bool is_lone = tiles == 1 && !is_gathered(job, end - first);
    int step = is_lone && takes_all_slices(end - first) ? inputs : SLICE;

    int slices = ceil_div(inputs, SLICE);
    for (int c = 0; c < PANEL; c += STRIP) /* the next panel's */
        __builtin_prefetch(job->w->i16_scales + (panel + 1) * PANEL + c);
    _Alignas(64) float sums[I16_BLOCK_ROWS][PANEL], gathered[TILE_ROWS][SLICE_STRIDE];
    for (int k = 0; k < inputs; k += step) {
        tile.depth = min(step, inputs - k);
        tile.w.at[0] = job->w->data + panel * run + k / GROUP * pair;
        tile.w.at[1] = tile.w.at[0] + plane * (GROUP / 2);
        if (uses_winograd(job->w) && end - first > 1) {
            tile.terms = job->w->i16_terms + (panel * slices + k / SLICE) * PANEL;
            for (int c = 0; c < ceil_div(tile.depth, SLICE) * PANEL; c += STRIP)
                __builtin_prefetch(tile.terms + slices * PANEL + c);
        }
        bool is_last = k + step >= inputs;
        for (int t = 0, row = first; t < tiles; t++) {
            int rows = fewest + (t < fuller_tiles);
            share_prefetching(&tile, t, tiles);
            tile.x = slice_of_rows(job, row, rows, k, gathered);
            float (*own)[PANEL] = &sums[row - first];
            if (k == 0) memset(own, 0, rows * sizeof *own);
            if (is_last) prefetch_outputs(job, row, rows, panel);
            add_slice(own, job->w, rows, &tile);
            for (int r = 0; is_last && r < rows; r++) write_row(job, row + r, panel, own[r]);
            row += rows;
        }
    }
}

static void i16_item(const Matmul *job, int panel, int row, int end) {
    for (; row < end; row += I16_BLOCK_ROWS)
        i16_block(job, panel, row, min(row + I16_BLOCK_ROWS, end));
}
#endif

static void matmul(const void *argument, int item, int thread) {
    const Matmul *job = argument;
    int panels = job->w->outputs / PANEL, row = item / panels * job->block_rows;
    int end = min(row + job->block_rows, job->rows);
#if DOTS_I16
    if (job->w->type == I16) return i16_item(job, item % panels, row, end);
#endif
    (job->w->type == QUANTISED ? quantised_item : plain_item)(job, item % panels, row, end);
}

static void convert(const void *argument, int row, int thread) {
    const ConvertJob job = *(const ConvertJob *)argument;
    const float *x = row_at(job.x, row);
    int width = job.w->inputs;
    if (job.w->type == QUANTISED) {
        quantise_row((char *)row_at(job.out, row), x, job.w);
        if (uses_winograd(job.w)) add_block_terms((char *)row_at(job.out, row), job.w);
        return;
    }
#if DOTS_I16
    if (job.w->type == I16) return round_row(job.out, row, x, job.w);
#endif
    for (int c = 0; c < width; c += LANES) put(job.out, row, c, load(x + c));
}
