#include "phases.h"

#include <stdlib.h>

/* A block of input rows stays in a core's L2 cache while the weights stream past it. */
enum { BLOCK_BYTES = 256 << 10 };

Rows allocate_rows(int rows, int columns, bool narrow) {
    /* An odd number of cache lines, so that the rows of a tile fall in different cache sets. */
    size_t stride = (size_t)(ceil_div(columns, PANEL) * PANEL + STRIP);
    return (Rows){aligned_alloc(64, (size_t)rows * stride * sizeof(float)), stride, narrow};
}

Rows allocate_converted(int rows, int inputs) {
    return allocate_rows(ceil_div(rows, BLOCK_ROWS) * BLOCK_ROWS, inputs, true);
}

void run_product(Pool *pool, const Kernels *kernels, Product job, Rows converted) {
    if (job.rows == 0) return;
    Type type = job.w->type;
    if (type == QUANTISED || type == I16 || (type == BF16 && kernels->narrows && !job.x.narrow)) {
        Conversion first = {converted, job.x, job.w, job.rows};
        pool_run(pool, kernels->convert, &first, ceil_div(job.rows, ROWS_PER_ITEM));
        job.x = converted;
    }
    int tile = type == QUANTISED ? BLOCK_ROWS : kernels->tile_rows,
        tiles = ceil_div(job.rows, tile);
    int row_bytes = job.w->inputs * (job.x.narrow ? 2 : 4);
    int blocks = ceil_div(tiles, max(4, BLOCK_BYTES / row_bytes / tile));
    job.block_rows = ceil_div(tiles, blocks) * tile;
    int items = ceil_div(job.rows, job.block_rows) * (job.w->outputs / PANEL);
    pool_run(pool, kernels->product, &job, items);
}

void run_attention(Pool *pool, const Kernels *kernels, Attention job, QueryTile *tiles,
                   const int32_t *counts, int sequences, int kv_heads) {
    job.tiles = tiles;
    for (int i = 0, query = 0; i < sequences; i++) {
        for (int end = query + counts[i] * job.group; query < end;) {
            int count = min(kernels->tile_rows, end - query);
            tiles[job.num_tiles++] = (QueryTile){query, count};
            query += count;
        }
    }
    pool_run(pool, kernels->attend, &job, job.num_tiles * kv_heads);
}
