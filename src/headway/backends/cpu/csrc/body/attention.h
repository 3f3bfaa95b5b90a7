/* Attention over the paged cache.
 *
 * The context is cut into spans at fixed positions. For each span, a query gets its scores, a
 * softmax and the weighted values, and those partial results are merged from the first span to the
 * last. So a query's result is the same whether one thread takes all its spans or many share them.
 *
 * A position that a query may not see gets a weight of exactly zero, so its result is also the same
 * in any tile. Values are read only up to the tile's last position: later slots of a page may hold
 * another sequence's stale values. Pages wholly before a window are never read, so they may have
 * been freed.
 */
#pragma once

enum { PAGES_AHEAD = 2 };

/* The keys and values of one span under one KV head. Positions count from the span's start. */
typedef struct {
    KVCache cache; /* in strips */
    int head, head_dim, value_dim;
    const int32_t *pages;
    int last_page; /* the last of `pages` that may be read, which can lie in a later span */
} Span;

/* Up to TILE_ROWS queries, and the positions of a span that any of them sees. */
typedef struct {
    int first, last;
    const float *queries[TILE_ROWS];
    float *scores[TILE_ROWS]; /* indexed by position */
    Partial *results[TILE_ROWS];
} Queries;

/* A page's keys, which its values follow. An index past the last page gives the last page. */
INLINE const half *keys_at(const Span *span, int index) {
    return page_at(span->cache, span->head, span->pages[min(index, span->last_page)]);
}

INLINE const half *values_at(const Span *span, int index) {
    return keys_at(span, index) + span->head_dim * STRIP;
}

/* Contiguous strips, which prefetch what lies `ahead` values further on as they are read. */
INLINE Strips page_strips(ptrdiff_t ahead) {
    return (Strips){
        .pair_stride = pair_bytes(F16),
        .group_stride = pair_bytes(F16) * GROUP / 2,
        .ahead = ahead * (ptrdiff_t)sizeof(half),
    };
}

INLINE void score(int rows, const Queries *tile, const Span *span) {
    const float *queries[TILE_ROWS];
    UNROLLED_FOR (int r = 0; r < rows; r++) queries[r] = tile->queries[r];
    for (int p = tile->first / STRIP; p <= tile->last / STRIP; p += TILE_STRIPS) {
        Strips keys = page_strips(keys_at(span, p + PAGES_AHEAD) - keys_at(span, p));
        UNROLLED_FOR (int s = 0; s < TILE_STRIPS; s++)
            keys.at[s] = (const char *)keys_at(span, p + s);
        Sums sums;
        clear(&sums, rows, TILE_STRIPS);
        accumulate(&sums, rows, TILE_STRIPS, F16, queries, keys,
                   (size_t)span->head_dim / GROUP * GROUP);
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int j = 0; j < TILE_STRIPS * STRIP_VECS; j++)
                store(tile->scores[r] + p * STRIP + j * LANES, sums.v[r][j]);
    }
}

/* Turns the scores of query `r`, which sees the positions from `first` to `last`, into weights. */
static void softmax(const Queries *tile, int r, int first, int last, float scale) {
    float *scores = tile->scores[r];
    Partial *result = tile->results[r];
    result->total = 0;
    if (first > last) return;
    int begin = tile->first / STRIP * STRIP, end = round_up(tile->last + 1, STRIP);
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
    result->top = top;
    result->total = lane_sum(total);
}

/* May write a strip past value_dim. */
INLINE void sum_values(int rows, const Queries *tile, const Span *span) {
    int value_dim = span->value_dim;
    for (int d = 0; d < value_dim; d += TILE_STRIPS * STRIP) {
        Sums sums;
        clear(&sums, rows, TILE_STRIPS);
        for (int p = tile->first / STRIP; p <= tile->last / STRIP; p++) {
            const half *page = values_at(span, p);
            Strips values = page_strips(values_at(span, p + PAGES_AHEAD) - page);
            const float *weights[TILE_ROWS];
            UNROLLED_FOR (int s = 0; s < TILE_STRIPS; s++)
                values.at[s] = (const char *)(page + min(d + s * STRIP, value_dim - STRIP) * STRIP);
            UNROLLED_FOR (int r = 0; r < rows; r++) weights[r] = tile->scores[r] + p * STRIP;
            int tokens = min(STRIP, tile->last + 1 - p * STRIP);
            accumulate(&sums, rows, TILE_STRIPS, F16, weights, values, (size_t)tokens);
        }
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int j = 0; j < TILE_STRIPS * STRIP_VECS; j++)
                store(tile->results[r]->values + d + j * LANES, sums.v[r][j]);
    }
}

/* Adds a later span to `to`, which has a position already. */
static void merge(Partial *to, const Partial *from, const Attention *a) {
    if (from->total == 0) return;
    float top = from->top > to->top ? from->top : to->top;
    vec earlier = exponential(splat((to->top - top) * a->scale));
    vec later = exponential(splat((from->top - top) * a->scale));
    to->top = top;
    to->total = to->total * earlier[0] + from->total * later[0];
    for (int d = 0; d < a->value_dim; d += LANES)
        store(to->values + d,
              multiply_add(load(from->values + d), later, load(to->values + d) * earlier));
}

/* Where a query is among the rows of activations. */
typedef struct {
    int row, head;
} Query;

INLINE Query query_at(const Attention *a, int kv_head, int query) {
    int group = a->heads / a->kv_heads;
    return (Query){query / group, kv_head * group + query % group};
}

static void write_output(const AttentionJob *job, Query query, const Partial *result) {
    const Attention *a = job->block;
    float sink = a->sinks ? expf(a->sinks[query.head] - result->top * a->scale) : 0;
    float inverse = 1.0f / (result->total + sink);
    for (int d = 0, column = query.head * a->head_dim; d < a->value_dim; d += LANES) {
        vec y = load(result->values + d) * inverse;
        if (job->gate.data)
            y /= 1.0f + exponential(-load(row_at(job->gate, query.row) + column + d));
        put(job->out, query.row, column + d, y);
    }
}

/* ---- Copying a cache that is by token into strips ---- */

/* Writes `size` columns of STRIP tokens, from `first` on, as (column, token). */
static void transpose_tokens(half *restrict strip, const half *const tokens[STRIP], int first,
                             int size) {
    const half *from[STRIP];
    UNROLLED_FOR (int t = 0; t < STRIP; t++) from[t] = tokens[t] + first;
    for (size_t d = 0; d < (size_t)size; d++)
        UNROLLED_FOR (int t = 0; t < STRIP; t++) strip[d * STRIP + t] = from[t][d];
}

/* Copies the positions from `start` to `last` into the thread's strips. With `chosen`, positions
 * count through those blocks alone. */
static Span copy_span(const AttentionJob *job, Span from, const int32_t *chosen, int start,
                      int last, int thread) {
    static const int32_t in_order[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    _Static_assert(sizeof in_order == SPAN / STRIP * sizeof(int32_t), "a page for each of a span");
    int block_size = job->block->indexer.block_size, token_size = from.cache.token_size;
    Span to = {job->scratch.strips, thread,   from.head_dim,
               from.value_dim,      in_order, (last - start) / STRIP};
    for (int p = 0; p <= to.last_page; p++) {
        const half *tokens[STRIP];
        for (int t = 0; t < STRIP; t++) {
            int position = min(start + p * STRIP + t, last);
            if (chosen)
                position = chosen[position / block_size] * block_size + position % block_size;
            tokens[t] = page_at(from.cache, from.head, from.pages[position / STRIP]) +
                        position % STRIP * token_size;
        }
        half *keys = page_at(to.cache, thread, p), *values = keys + to.head_dim * STRIP;
        for (int t = 0; t < STRIP; t++)
            for (int d = 0; d < to.value_dim; d += STRIP)
                memcpy(values + (d + t) * STRIP, tokens[t] + d, STRIP * sizeof(half));
        transpose_tokens(keys, tokens, token_size - to.head_dim, to.head_dim);
    }
    return to;
}

/* ---- The items ---- */

/* One tile under one KV head. */
typedef struct {
    const AttentionJob *job;
    QueryTile tile;
    int kv_head, thread;
    Rows results; /* a Partial for each query, into which each span is merged */
} AttentionItem;

INLINE Partial *partial_at(Rows rows, int row) { return (Partial *)row_at(rows, row); }

/* The thread's own partials, from the `first` on. */
INLINE Rows own_partials(const AttentionJob *job, int thread, int first) {
    Rows own = job->scratch.own;
    return (Rows){row_at(own, thread * (MAX_TILE_QUERIES + MAX_TILE_ROWS) + first), own.stride};
}

/* The partials of a shared tile's queries for one of its spans. */
INLINE Rows shared_partials(const AttentionJob *job, QueryTile tile, int kv_head, int span) {
    Rows all = job->scratch.partials;
    int first = tile.partials + (kv_head * tile.spans + span) * tile.count;
    return (Rows){row_at(all, first), all.stride};
}

static Span open_span(const AttentionItem *item, int start) {
    const AttentionJob *job = item->job;
    const Attention *a = job->block;
    int row = query_at(a, 0, item->tile.first + item->tile.count - 1).row;
    RowInfo info = job->row_info[row];
    int last = last_visible(a, info);
    const int32_t *pages = pages_of(job->pages, info.sequence);
    Span span = {a->cache, item->kv_head, a->head_dim, a->value_dim, pages};
    if (a->cache.by_token) {
        const int32_t *chosen = is_sparse(&a->indexer, info) ? chosen_blocks(job, row) : NULL;
        return copy_span(job, span, chosen, start, min(last, start + SPAN - 1), item->thread);
    }
    span.pages += start / STRIP;
    span.last_page = (last - start) / STRIP;
    return span;
}

/* Adds the span at `start` to the results of `count` of the item's queries, from its `first` on. */
static void attend_to_span(const AttentionItem *item, const Span *span, int start, int first,
                           int count) {
    const AttentionJob *job = item->job;
    const Attention *a = job->block;
    Rows spare = own_partials(job, item->thread, MAX_TILE_QUERIES);
    Queries tile = {.first = INT32_MAX, .last = -1};
    int firsts[TILE_ROWS], lasts[TILE_ROWS];
    for (int r = 0; r < count; r++) {
        Query query = query_at(a, item->kv_head, item->tile.first + first + r);
        RowInfo info = job->row_info[query.row];
        Partial *so_far = partial_at(item->results, first + r);
        firsts[r] = max(first_visible(info.position, a->window) - start, 0);
        lasts[r] = min(last_visible(a, info) - start, a->span - 1);
        tile.queries[r] = row_at(job->q, query.row) + query.head * a->head_dim;
        tile.scores[r] = row_at(job->scratch.scores, item->thread * MAX_TILE_ROWS + r);
        tile.results[r] = so_far->total == 0 ? so_far : partial_at(spare, r);
        tile.first = min(tile.first, firsts[r]);
        tile.last = max(tile.last, lasts[r]);
    }
    if (tile.first > tile.last) return;

    WITH_CONSTANT_ROWS(count, score, &tile, span);
    for (int r = 0; r < count; r++) softmax(&tile, r, firsts[r], lasts[r], a->scale);
    WITH_CONSTANT_ROWS(count, sum_values, &tile, span);
    for (int r = 0; r < count; r++) {
        Partial *so_far = partial_at(item->results, first + r);
        if (tile.results[r] != so_far) merge(so_far, tile.results[r], a);
    }
}

static void attend(const void *argument, int index, int thread) {
    const AttentionJob *job = argument;
    const Attention *a = job->block;
    TilePart part = job->scratch.parts[index % job->num_parts];
    QueryTile tile = job->scratch.tiles[part.tile];
    AttentionItem item = {job, tile, index / job->num_parts, thread};
    bool is_shared = tile.partials >= 0;
    item.results = is_shared ? shared_partials(job, tile, item.kv_head, part.index)
                             : own_partials(job, thread, 0);
    for (int q = 0; q < tile.count; q++) partial_at(item.results, q)->total = 0;

    for (int s = part.index; s < (is_shared ? part.index + 1 : tile.spans); s++) {
        int start = (tile.first_span + s) * a->span;
        Span span = open_span(&item, start);
        for (int q = 0, left = ceil_div(tile.count, TILE_ROWS), count; left; left--, q += count) {
            count = ceil_div(tile.count - q, left);
            attend_to_span(&item, &span, start, q, count);
        }
    }
    for (int q = 0; !is_shared && q < tile.count; q++)
        write_output(job, query_at(a, item.kv_head, tile.first + q), partial_at(item.results, q));
}

static void merge_spans(const void *argument, int index, int thread) {
    const AttentionJob *job = argument;
    TilePart part = job->scratch.merges[index % job->num_merges];
    QueryTile tile = job->scratch.tiles[part.tile];
    int kv_head = index / job->num_merges;
    Partial *result = partial_at(shared_partials(job, tile, kv_head, 0), part.index);
    for (int s = 1; s < tile.spans; s++) {
        Partial *next = partial_at(shared_partials(job, tile, kv_head, s), part.index);
        if (result->total == 0) result = next;
        else merge(result, next, job->block);
    }
    write_output(job, query_at(job->block, kv_head, tile.first + part.index), result);
}
