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
typedef struct Span {
    KVCache cache;
    int head, head_dim, value_dim;
    const int32_t *pages;
    int last_page; /* the last of `pages` that may be read, which can lie in a later span */
    const struct Span *source; /* the consecutive pages that these are a copy of, or NULL */
} Span;

/* Up to TILE_ROWS queries in one span. */
typedef struct {
    int firsts[TILE_ROWS], lasts[TILE_ROWS]; /* the positions that each sees, which may be none */
    int first, last;                         /* those that any of them sees */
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

/* Hides the positions that query `r` does not see, and returns its largest score. */
INLINE float mask_scores(const Queries *tile, int r) {
    float *scores = tile->scores[r];
    int begin = tile->first / STRIP * STRIP, end = round_up(tile->last + 1, STRIP);
    for (int i = begin; i < min(tile->firsts[r], end); i++) scores[i] = -INFINITY;
    for (int i = max(tile->lasts[r] + 1, begin); i < end; i++) scores[i] = -INFINITY;
    vec tops = splat(-INFINITY);
    for (int i = begin; i < end; i += LANES) tops = larger(tops, load(scores + i));
    return lane_max(tops);
}

/* Turns scores into weights. Each step is done for all queries before the next, so that their
 * chains of maxima and of sums overlap. */
static void softmax(int rows, const Queries *tile, float scale) {
    int begin = tile->first / STRIP * STRIP, end = round_up(tile->last + 1, STRIP);
    for (int r = 0; r < rows; r++) tile->results[r]->top = mask_scores(tile, r);
    vec totals[TILE_ROWS];
    for (int r = 0; r < rows; r++) {
        float *scores = tile->scores[r], top = tile->results[r]->top;
        vec total = splat(0);
        for (int i = begin; i < end; i += LANES) {
            vec weights = exponential((load(scores + i) - top) * scale);
            store(scores + i, weights);
            total += weights;
        }
        totals[r] = total;
    }
    for (int r = 0; r < rows; r++)
        tile->results[r]->total = tile->firsts[r] <= tile->lasts[r] ? lane_sum(totals[r]) : 0;
}

/* May write a strip past value_dim. */
INLINE void sum_values(int rows, const Queries *tile, const Span *span) {
    int value_dim = span->value_dim;
    for (int d = 0; d < value_dim; d += TILE_STRIPS * STRIP) {
        Sums sums;
        clear(&sums, rows, TILE_STRIPS);
        for (int p = tile->first / STRIP; p <= tile->last / STRIP; p++) {
            const half *page = values_at(span, p);
            /* A copy is in the core's cache, so it leaves time to fetch the next span. */
            const half *later = span->source ? keys_at(span->source, p + SPAN / STRIP)
                                             : values_at(span, p + PAGES_AHEAD);
            Strips values = page_strips(later - page);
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
    const Attention *a = job->attention;
    float sink = a->sinks ? expf(a->sinks[query.head] - result->top * a->scale) : 0;
    float inverse = 1.0f / (result->total + sink);
    for (int d = 0, column = query.head * a->head_dim; d < a->value_dim; d += LANES) {
        vec y = load(result->values + d) * inverse;
        if (job->gate.data)
            y /= 1.0f + exponential(-load(row_at(job->gate, query.row) + column + d));
        put(job->out, query.row, column + d, y);
    }
}

/* Writes `size` columns of STRIP tokens, from `first` on, as (column, token). */
static void transpose_tokens(half *restrict strip, const half *const tokens[STRIP], int first,
                             int size) {
    const half *from[STRIP];
    UNROLLED_FOR (int t = 0; t < STRIP; t++) from[t] = tokens[t] + first;
    for (size_t d = 0; d < (size_t)size; d++)
        UNROLLED_FOR (int t = 0; t < STRIP; t++) strip[d * STRIP + t] = from[t][d];
}

/* ---- The items ---- */

/* One tile under one KV head. */
typedef struct {
    const AttentionJob *job;
    QueryTile tile;
    int kv_head, thread;
    RowInfo last_row;
    Rows results; /* a Partial for each query, into which each span is merged */
} AttentionItem;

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
    int last_page = (last_visible(a, item->last_row) - start) / STRIP;
    return (Span){a->cache, item->kv_head, a->head_dim, a->value_dim, pages, last_page};
}

/* Copies the span at `start` into the thread's strips. */
static Span copy_span(const AttentionItem *item, const Span *source, int start) {
    static const int32_t in_order[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    _Static_assert(sizeof in_order == SPAN / STRIP * sizeof(int32_t), "an entry for each page");
    const AttentionJob *job = item->job;
    const Attention *a = job->attention;
    const int32_t *pages = pages_of(job->pages, item->last_row.sequence), *chosen = NULL;
    if (is_sparse(&a->indexer, item->last_row))
        chosen = chosen_blocks(job, query_at(a, 0, item->tile.first).row);
    int last = min(last_visible(a, item->last_row), start + SPAN - 1);
    int block_size = a->indexer.block_size, token_size = a->cache.token_size;
    Span copy = {job->scratch.strips,
                 item->thread,
                 a->head_dim,
                 a->value_dim,
                 in_order,
                 .last_page = (last - start) / STRIP,
                 .source = chosen ? NULL : source};
    for (int p = 0; p <= copy.last_page; p++) {
        const half *tokens[STRIP];
        for (int t = 0; t < STRIP; t++) {
            int at = min(start + p * STRIP + t, last);
            if (chosen) at = chosen[at / block_size] * block_size + at % block_size;
            tokens[t] =
                page_at(a->cache, item->kv_head, pages[at / STRIP]) + at % STRIP * token_size;
        }
        half *keys = page_at(copy.cache, item->thread, p), *values = keys + copy.head_dim * STRIP;
        for (int t = 0; t < STRIP; t++)
            for (int d = 0; d < copy.value_dim; d += STRIP)
                memcpy(values + (d + t) * STRIP, tokens[t] + d, STRIP * sizeof(half));
        transpose_tokens(keys, tokens, token_size - copy.head_dim, copy.head_dim);
    }
    return copy;
}

/* Adds the span at `start` to the results of `count` of the item's queries, from its `first` on. */
static void attend_to_span(const AttentionItem *item, const Span *span, int start, int first,
                           int count) {
    const AttentionJob *job = item->job;
    const Attention *a = job->attention;
    Rows spare = own_partials(job, item->thread, MAX_TILE_QUERIES);
    Queries tile = {.first = INT32_MAX, .last = -1};
    for (int r = 0; r < count; r++) {
        Query query = query_at(a, item->kv_head, item->tile.first + first + r);
        RowInfo info = job->row_info[query.row];
        Partial *so_far = partial_at(item->results, first + r);
        tile.firsts[r] = max(first_visible(info.position, a->window) - start, 0);
        tile.lasts[r] = min(last_visible(a, info) - start, a->span - 1);
        tile.queries[r] = row_at(job->q, query.row) + query.head * a->head_dim;
        tile.scores[r] = row_at(job->scratch.scores, item->thread * MAX_TILE_ROWS + r);
        tile.results[r] = so_far->total == 0 ? so_far : partial_at(spare, r);
        tile.first = min(tile.first, tile.firsts[r]);
        tile.last = max(tile.last, tile.lasts[r]);
    }
    if (tile.first > tile.last) return;

    WITH_CONSTANT_ROWS(count, score, &tile, span);
    softmax(count, &tile, a->scale);
    WITH_CONSTANT_ROWS(count, sum_values, &tile, span);
    for (int r = 0; r < count; r++) {
        Partial *so_far = partial_at(item->results, first + r);
        if (tile.results[r] != so_far) merge(so_far, tile.results[r], a);
    }
}

static void attend(const void *argument, int index, int thread) {
    const AttentionJob *job = argument;
    const Attention *a = job->attention;
    TilePart part = job->scratch.parts[index % job->num_parts];
    QueryTile tile = job->scratch.tiles[part.tile];
    RowInfo last_row = job->row_info[query_at(a, 0, tile.first + tile.count - 1).row];
    AttentionItem item = {job, tile, index / job->num_parts, thread, last_row};
    bool is_shared = tile.partials >= 0;
    item.results = is_shared ? shared_partials(job, tile, item.kv_head, part.index)
                             : own_partials(job, thread, 0);
    for (int q = 0; q < tile.count; q++) partial_at(item.results, q)->total = 0;

    for (int s = part.index; s < (is_shared ? part.index + 1 : tile.spans); s++) {
        int start = (tile.first_span + s) * a->span;
        Span stored = span_at(&item, start);
        Span span = a->cache.by_token ? copy_span(&item, &stored, start) : stored;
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
        else merge(result, next, job->attention);
    }
    write_output(job, query_at(job->attention, kv_head, tile.first + part.index), result);
}
