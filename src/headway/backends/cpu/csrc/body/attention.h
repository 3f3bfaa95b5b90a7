/* Attention over the paged cache.
 *
 * The context is cut into spans at fixed positions. For each span, a query gets its scores, a
 * softmax and the weighted values, and those partial results are merged from the first span to the
 * last. So a query's result is the same whether one thread takes all its spans or many share them.
 */
#pragma once

#include "span.h"

/* Adds a later span to `to`, which has a position already. */
INLINE void merge(Partial *to, const Partial *from, int value_dim) {
    if (from->total == 0) return;
    bool is_higher = from->top > to->top;
    const Partial *high = is_higher ? from : to, *low = is_higher ? to : from;
    vec factor = exponential(splat(low->top - high->top));
    to->top = high->top;
    to->total = low->total * factor[0] + high->total;
    for (int d = 0; d < value_dim; d += LANES)
        store(to->values + d, multiply_add(load(low->values + d), factor, load(high->values + d)));
}

/* Where a query is among the rows of activations. */
typedef struct {
    int row, head;
} Query;

INLINE Query query_at(const Attention *a, int kv_head, int query) {
    int group = a->heads / a->kv_heads;
    return (Query){query / group, kv_head * group + query % group};
}

static void write_output(const AttentionJob *job, Query query, Partial *result) {
    const Attention *a = job->attention;
    float sink = a->sinks ? expf(a->sinks[query.head] - result->top) : 0;
    hadamard(result->values, a->value_dim, a->cache);
    float inverse = 1.0f / (result->total + sink);
    for (int d = 0, column = query.head * a->head_dim; d < a->value_dim; d += LANES) {
        vec y = load(result->values + d) * inverse;
        if (job->gate.data)
            y /= 1.0f + exponential(-load(row_at(job->gate, query.row) + column + d));
        put(job->out, query.row, column + d, y);
    }
}

/* ---- The items ---- */

/* One tile under one KV head, and those of its spans that one thread takes. */
typedef struct {
    const AttentionJob *job;
    QueryTile tile;
    int kv_head;
    int start, end; /* the positions at which the first span starts and the last ends */
    RowInfo first_row, last_row;
} AttentionItem;

static AttentionItem item_at(const AttentionJob *job, int index) {
    const Attention *a = job->attention;
    TilePart part = job->scratch.parts[index % job->num_parts];
    QueryTile tile = job->scratch.tiles[part.tile];
    int start = (tile.first_span + part.index) * a->span;
    return (AttentionItem){
        job,
        tile,
        index / job->num_parts,
        start,
        start + (tile.partials >= 0 ? 1 : tile.spans) * a->span,
        job->row_info[query_at(a, 0, tile.first).row],
        job->row_info[query_at(a, 0, tile.first + tile.count - 1).row],
    };
}

INLINE Partial *partial_at(Rows rows, int row) { return (Partial *)row_at(rows, row); }

/* The thread's own partials, from the `first` on. */
INLINE Rows own_partials(const AttentionJob *job, int thread, int first) {
    return rows_from(job->scratch.own, thread * (MAX_TILE_QUERIES + MAX_TILE_ROWS) + first);
}

/* The partials of a shared tile's queries for one of its spans. */
INLINE Rows shared_partials(const AttentionJob *job, QueryTile tile, int kv_head, int span) {
    int first = tile.partials + (kv_head * tile.spans + span) * tile.count;
    return rows_from(job->scratch.partials, first);
}

/* The span at `start`, where it lies in the cache. */
static Span span_at(const AttentionItem *item, int start) {
    const Attention *a = item->job->attention;
    const int32_t *pages = pages_of(item->job->pages, item->last_row.sequence) + start / STRIP;
    int first = max(first_visible(item->first_row.position, a->window) - start, 0);
    int last = min(last_visible(a, item->last_row) - start, a->span - 1);
    return (Span){page_at(a->cache, item->kv_head, 0), page_bytes(a->cache), pages, first / STRIP,
                  last / STRIP};
}

/* Copies the span at `start` into the thread's strips. */
static Span copy_span(const AttentionItem *item, int start, int thread) {
    static const int32_t in_order[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    _Static_assert(sizeof in_order == SPAN / STRIP * sizeof(int32_t), "an entry for each page");
    const AttentionJob *job = item->job;
    const Attention *a = job->attention;
    KVCache cache = a->cache;
    const int32_t *pages = pages_of(job->pages, item->last_row.sequence), *chosen = NULL;
    if (is_sparse(&a->indexer, item->last_row))
        chosen = chosen_blocks(job, query_at(a, 0, item->tile.first).row);
    int last = min(last_visible(a, item->last_row), start + SPAN - 1);
    int block_size = a->indexer.block_size;
    Span copy = {page_at(job->scratch.strips, thread, 0), page_bytes(job->scratch.strips), in_order,
                 0, (last - start) / STRIP};
    for (int p = 0; p <= copy.last_page; p++) {
        char *keys = page_of(&copy, p);
        const char *tokens[STRIP];
        for (int t = 0; t < STRIP; t++) {
            int at = min(start + p * STRIP + t, last);
            if (chosen) at = chosen[at / block_size] * block_size + at % block_size;
            char *page = page_at(cache, item->kv_head, pages[at / STRIP]);
            tokens[t] = token_at(cache, page, at % STRIP);
            page_scales(&copy, p)[t] = scales_of(cache, page)[at % STRIP];
        }
        char *values = keys + a->head_dim * STRIP * kv_type_size(cache.type);
        WITH_INTEGER_TYPE(cache.type, put_values, values, tokens, a->value_dim);
        WITH_INTEGER_TYPE(cache.type, put_keys, keys, tokens, cache.token_size - a->head_dim,
                          a->head_dim);
    }
    return copy;
}

/* Fetches the span that follows the one at `start`, while this one is read `passes` times. */
static Prefetcher prefetcher_for(const AttentionItem *item, int index, int start, int passes) {
    const AttentionJob *job = item->job;
    const Attention *a = job->attention;
    Prefetcher p = {.span.last_page = -1};
    bool is_last = start + a->span == item->end;
    if (is_last && (!job->has_long_shares || index + 1 == job->num_parts * a->kv_heads)) return p;
    AttentionItem next = is_last ? item_at(job, index + 1) : *item;
    if (is_sparse(&a->indexer, next.last_row)) return p;
    p.span = span_at(&next, is_last ? next.start : start + a->span);
    int blocks = passes * (a->head_dim + a->value_dim) / STRIP; /* of products, for each page */
    p.step = ceil_div((int)page_bytes(a->cache), blocks);
    return p;
}

/* Up to TILE_ROWS of an item's queries, as every span needs them. */
typedef struct {
    int first, count;                        /* among the item's */
    int firsts[TILE_ROWS], lasts[TILE_ROWS]; /* the positions that each sees */
    float scales[TILE_ROWS];
    Inputs *queries;
} QueryRows;

static QueryRows gather_queries(const AttentionItem *item, int first, int count, Inputs *queries) {
    const AttentionJob *job = item->job;
    const Attention *a = job->attention;
    QueryRows rows = {first, count, .queries = queries};
    for (int r = 0; r < count; r++) {
        Query query = query_at(a, item->kv_head, item->tile.first + first + r);
        RowInfo info = job->row_info[query.row];
        const float *q = row_at(job->q, query.row) + query.head * a->head_dim;
        rows.firsts[r] = first_visible(info.position, a->window);
        rows.lasts[r] = last_visible(a, info);
        rows.scales[r] = a->scale * query_scale(q, a->head_dim, a->cache.type);
        place_query(queries, r, q, a->head_dim, a->cache.type);
    }
    return rows;
}

/* What one thread works in. */
typedef struct {
    Rows results; /* a Partial for each of the item's queries, into which each span is merged */
    Rows spare;   /* one span's partials, until they are merged */
    Inputs *scores;
    Prefetcher prefetcher;
} Workspace;

/* Adds the span at `start` to the results of `rows`. */
static void attend_to_span(const Attention *a, Workspace *w, const QueryRows *rows,
                           const Span *span, int start) {
    Queries tile;
    tile.queries = rows->queries, tile.scales = rows->scales, tile.scores = w->scores;
    int count = rows->count, first = INT32_MAX, last = -1;
    for (int r = 0; r < count; r++) {
        Partial *so_far = partial_at(w->results, rows->first + r);
        tile.firsts[r] = max(rows->firsts[r] - start, 0);
        tile.lasts[r] = min(rows->lasts[r] - start, a->span - 1);
        tile.results[r] = so_far->total == 0 ? so_far : partial_at(w->spare, r);
        first = min(first, tile.firsts[r]);
        last = max(last, tile.lasts[r]);
    }
    if (first > last) return;
    tile.first_page = first / STRIP, tile.last_page = last / STRIP;

    score(count, &tile, span, a, &w->prefetcher);
    softmax(count, &tile, span, a->cache.type);
    sum_values(count, &tile, span, a, &w->prefetcher);
    for (int r = 0; r < count; r++) {
        Partial *so_far = partial_at(w->results, rows->first + r);
        if (tile.results[r] != so_far) merge(so_far, tile.results[r], a->value_dim);
    }
}

static void attend(const void *argument, int index, int thread) {
    const AttentionJob *job = argument;
    const Attention *a = job->attention;
    AttentionItem item = item_at(job, index);
    QueryTile tile = item.tile;
    Workspace w = {own_partials(job, thread, 0), own_partials(job, thread, MAX_TILE_QUERIES)};
    if (tile.partials >= 0)
        w.results =
            shared_partials(job, tile, item.kv_head, item.start / a->span - tile.first_span);
    for (int q = 0; q < tile.count; q++) partial_at(w.results, q)->total = 0;

    Inputs *inputs = job->scratch.inputs + thread * job->scratch.inputs_per_thread;
    QueryRows rows[(MAX_TILE_QUERIES + TILE_ROWS - 1) / TILE_ROWS];
    int passes = ceil_div(tile.count, TILE_ROWS); /* over each span, with about as many queries */
    for (int i = 0, first = 0; i < passes; i++) {
        rows[i] = gather_queries(&item, first, ceil_div(tile.count - first, passes - i), inputs);
        first += rows[i].count;
        inputs += a->head_dim / STRIP;
    }
    w.scores = inputs;

    for (int start = item.start; start < item.end; start += a->span) {
        Span span = a->cache.by_token ? copy_span(&item, start, thread) : span_at(&item, start);
        w.prefetcher = prefetcher_for(&item, index, start, passes);
        for (int i = 0; i < passes; i++) attend_to_span(a, &w, &rows[i], &span, start);
    }
    for (int q = 0; tile.partials < 0 && q < tile.count; q++)
        write_output(job, query_at(a, item.kv_head, tile.first + q), partial_at(w.results, q));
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
        else merge(result, next, job->attention->value_dim);
    }
    write_output(job, query_at(job->attention, kv_head, tile.first + part.index), result);
}
