/* Attention over the paged cache: all of a tile's scores, a softmax, then the weighted values.
 *
 * A position that a query may not see gets a weight of exactly zero, so a query's result is the
 * same in any tile. Values are read only up to the tile's last position: later slots of a page may
 * hold another sequence's stale values. Pages wholly before a window are never read, so they
 * may have been freed.
 */
#pragma once

enum { PAGES_AHEAD = 2 };

/* One item: some queries of one sequence, under one KV head. */
typedef struct {
    KVCache cache;
    int head;
    const int32_t *pages;
    int first_page, last_page, last_position;
    const float *queries[TILE_ROWS];
    float *scores[TILE_ROWS]; /* indexed by position */
} AttentionItem;

static int last_visible(const Attention *a, RowInfo row) {
    return a->causal ? row.position : row.last_position;
}

/* A page's keys, which its values follow. An index past the last page gives the last page. */
INLINE const char *page_at(const AttentionItem *item, int index) {
    return (const char *)keys_at(item->cache, item->head, item->pages[min(index, item->last_page)]);
}

/* Contiguous strips, which prefetch the same part of a later page as they are read. */
INLINE Strips page_strips(const AttentionItem *item, int index) {
    return (Strips){
        .pair_stride = pair_bytes(F16),
        .group_stride = pair_bytes(F16) * GROUP / 2,
        .ahead = page_at(item, index + PAGES_AHEAD) - page_at(item, index),
    };
}

INLINE void score(int rows, const AttentionItem *item) {
    const float *queries[TILE_ROWS];
    UNROLLED_FOR (int r = 0; r < rows; r++) queries[r] = item->queries[r];
    for (int p = item->first_page; p <= item->last_page; p += TILE_STRIPS) {
        Strips keys = page_strips(item, p);
        UNROLLED_FOR (int s = 0; s < TILE_STRIPS; s++) keys.at[s] = page_at(item, p + s);
        Sums sums;
        clear(&sums, rows, TILE_STRIPS);
        accumulate(&sums, rows, TILE_STRIPS, F16, queries, keys, (size_t)item->cache.head_dim);
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int j = 0; j < TILE_STRIPS * STRIP_VECS; j++)
                store(item->scores[r] + p * STRIP + j * LANES, sums.v[r][j]);
    }
}

/* Turns the scores at positions `first` to `last` into weights, and returns their sum with that of
 * the sink, which may be NULL. */
static float softmax(const AttentionItem *item, float *scores, int first, int last, float scale,
                     const float *sink) {
    int begin = item->first_page * STRIP, end = (item->last_page + 1) * STRIP;
    for (int i = begin; i < first; i++) scores[i] = -INFINITY;
    for (int i = last + 1; i < end; i++) scores[i] = -INFINITY;

    vec tops = splat(-INFINITY), total = splat(0);
    for (int i = begin; i < end; i += LANES) tops = larger(tops, load(scores + i));
    float top = lane_max(tops);
    for (int i = begin; i < end; i += LANES) {
        vec weights = exponential((load(scores + i) - top) * scale);
        store(scores + i, weights);
        total += weights;
    }
    return lane_sum(total) + (sink ? expf(*sink - top * scale) : 0);
}

INLINE void sum_values(int rows, const AttentionItem *item, float out[][MAX_HEAD_DIM + STRIP]) {
    int head_dim = item->cache.head_dim;
    for (int d = 0; d < head_dim; d += TILE_STRIPS * STRIP) {
        Sums sums;
        clear(&sums, rows, TILE_STRIPS);
        for (int p = item->first_page; p <= item->last_page; p++) {
            const half *page = values_at(item->cache, item->head, item->pages[p]);
            Strips values = page_strips(item, p);
            const float *weights[TILE_ROWS];
            UNROLLED_FOR (int s = 0; s < TILE_STRIPS; s++)
                values.at[s] = (const char *)(page + min(d + s * STRIP, head_dim - STRIP) * STRIP);
            UNROLLED_FOR (int r = 0; r < rows; r++) weights[r] = item->scores[r] + p * STRIP;
            int tokens = min(STRIP, item->last_position + 1 - p * STRIP);
            accumulate(&sums, rows, TILE_STRIPS, F16, weights, values, (size_t)tokens);
        }
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int j = 0; j < TILE_STRIPS * STRIP_VECS; j++)
                store(&out[r][d + j * LANES], sums.v[r][j]);
    }
}

static void attend(const void *argument, int index, int thread) {
    const AttentionJob *job = argument;
    const Attention *a = job->block;
    QueryTile tile = job->tiles[index % job->num_tiles];
    int head_dim = a->head_dim, group = a->heads / a->kv_heads, rows[TILE_ROWS], columns[TILE_ROWS];
    RowInfo first = job->row_info[tile.first / group];
    int last = last_visible(a, job->row_info[(tile.first + tile.count - 1) / group]);
    AttentionItem item = {
        .cache = a->cache,
        .head = index / job->num_tiles,
        .pages = pages_of(job->pages, first.sequence),
        .first_page = first_visible(first.position, a->window) / STRIP,
        .last_page = last / STRIP,
        .last_position = last,
    };
    for (int r = 0; r < tile.count; r++) {
        rows[r] = (tile.first + r) / group;
        columns[r] = (item.head * group + (tile.first + r) % group) * head_dim;
        item.queries[r] = row_at(job->q, rows[r]) + columns[r];
        item.scores[r] = row_at(job->scores, thread * MAX_TILE_ROWS + r);
    }

    float totals[TILE_ROWS], out[TILE_ROWS][MAX_HEAD_DIM + STRIP];
    WITH_CONSTANT_ROWS(tile.count, score, &item);
    for (int r = 0; r < tile.count; r++) {
        RowInfo row = job->row_info[rows[r]];
        int from = first_visible(row.position, a->window);
        const float *sink = a->sinks ? a->sinks + columns[r] / head_dim : NULL;
        totals[r] = softmax(&item, item.scores[r], from, last_visible(a, row), a->scale, sink);
    }
    WITH_CONSTANT_ROWS(tile.count, sum_values, &item, out);
    for (int r = 0; r < tile.count; r++)
        for (int d = 0; d < head_dim; d += LANES) {
            vec y = load(&out[r][d]) * (1.0f / totals[r]);
            if (job->gate.data)
                y /= 1.0f + exponential(-load(row_at(job->gate, rows[r]) + columns[r] + d));
            put(job->out, rows[r], columns[r] + d, y);
        }
}
