/* Attention over the paged cache: all of a tile's scores, a softmax, then the weighted values.
 *
 * A position that a query may not see gets a weight of exactly zero, so its result is the same
 * in any tile. Values are read only up to the tile's last position: later slots of a page may
 * hold another sequence's leftovers.
 */
#pragma once

enum { PAGES_AHEAD = 2 };

/* One item: some queries of one sequence, under one KV head. */
typedef struct {
    Cache cache;
    int head;
    const int32_t *pages;
    int first_page, last_page, last_position;
    const float *queries[TILE_ROWS];
    float *scores[TILE_ROWS]; /* indexed by position */
} View;

static int first_visible(int position, int window) {
    return window ? max(0, position - window + 1) : 0;
}

/* The bytes of a page's keys, which its values follow. Past the last page, that one again. */
INLINE const char *page_at(const View *view, int index) {
    return (const char *)keys_at(view->cache, view->head, view->pages[min(index, view->last_page)]);
}

/* Contiguous strips, which fetch the same part of a later page as they are read. */
INLINE Strips page_strips(const View *view, int index) {
    return (Strips){
        .pair_stride = pair_bytes(F16),
        .group_stride = pair_bytes(F16) * GROUP / 2,
        .ahead = page_at(view, index + PAGES_AHEAD) - page_at(view, index),
    };
}

INLINE void score(int rows, const View *view) {
    const float *queries[TILE_ROWS];
    UNROLLED_FOR (int r = 0; r < rows; r++) queries[r] = view->queries[r];
    for (int p = view->first_page; p <= view->last_page; p += TILE_STRIPS) {
        Strips keys = page_strips(view, p);
        UNROLLED_FOR (int s = 0; s < TILE_STRIPS; s++) keys.at[s] = page_at(view, p + s);
        Sums sums;
        clear(&sums, rows, TILE_STRIPS);
        accumulate(&sums, rows, TILE_STRIPS, F16, queries, keys, (size_t)view->cache.head_dim);
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int j = 0; j < TILE_STRIPS * STRIP_VECS; j++)
                store(view->scores[r] + p * STRIP + j * LANES, sums.v[r][j]);
    }
}

/* Turns the scores at positions `first` to `last` into weights, and returns their sum. */
static float softmax(const View *view, float *scores, int first, int last, float scale) {
    int begin = view->first_page * STRIP, end = (view->last_page + 1) * STRIP;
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
    return lane_sum(total);
}

INLINE void weigh(int rows, const View *view, float out[][MAX_HEAD_DIM + STRIP]) {
    int head_dim = view->cache.head_dim;
    for (int d = 0; d < head_dim; d += TILE_STRIPS * STRIP) {
        Sums sums;
        clear(&sums, rows, TILE_STRIPS);
        for (int p = view->first_page; p <= view->last_page; p++) {
            const half *page = values_at(view->cache, view->head, view->pages[p]);
            Strips values = page_strips(view, p);
            const float *weights[TILE_ROWS];
            UNROLLED_FOR (int s = 0; s < TILE_STRIPS; s++)
                values.at[s] = (const char *)(page + min(d + s * STRIP, head_dim - STRIP) * STRIP);
            UNROLLED_FOR (int r = 0; r < rows; r++) weights[r] = view->scores[r] + p * STRIP;
            int tokens = min(STRIP, view->last_position + 1 - p * STRIP);
            accumulate(&sums, rows, TILE_STRIPS, F16, weights, values, (size_t)tokens);
        }
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int j = 0; j < TILE_STRIPS * STRIP_VECS; j++)
                store(&out[r][d + j * LANES], sums.v[r][j]);
    }
}

static void attend(const void *argument, int item, int thread) {
    const Attention *job = argument;
    QueryTile tile = job->tiles[item % job->num_tiles];
    int head_dim = job->cache.head_dim, rows[TILE_ROWS], columns[TILE_ROWS];
    Place first = job->places[tile.first / job->group];
    Place last = job->places[(tile.first + tile.count - 1) / job->group];
    View view = {
        .cache = job->cache,
        .head = item / job->num_tiles,
        .pages = first.pages,
        .first_page = first_visible(first.position, job->window) / STRIP,
        .last_page = last.position / STRIP,
        .last_position = last.position,
    };
    for (int r = 0; r < tile.count; r++) {
        rows[r] = (tile.first + r) / job->group;
        columns[r] = (view.head * job->group + (tile.first + r) % job->group) * head_dim;
        view.queries[r] = row_at(job->qkv, rows[r]) + columns[r];
        view.scores[r] = row_at(job->scores, thread * MAX_TILE_ROWS + r);
    }

    float totals[TILE_ROWS], out[TILE_ROWS][MAX_HEAD_DIM + STRIP];
    WITH_CONSTANT_ROWS(tile.count, score, &view);
    for (int r = 0; r < tile.count; r++) {
        int position = job->places[rows[r]].position, from = first_visible(position, job->window);
        totals[r] = softmax(&view, view.scores[r], from, position, job->scale);
    }
    WITH_CONSTANT_ROWS(tile.count, weigh, &view, out);
    for (int r = 0; r < tile.count; r++)
        for (int d = 0; d < head_dim; d += LANES)
            put(job->out, rows[r], columns[r] + d, load(&out[r][d]) * (1.0f / totals[r]));
}
