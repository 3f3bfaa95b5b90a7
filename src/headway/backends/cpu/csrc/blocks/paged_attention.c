/* Cuts attention into items for the thread pool. No cut changes a result: see body/attention.h. */
#include "paged_attention.h"

enum {
    ITEMS_PER_THREAD = 4,   /* so that threads which finish early find items to take */
    MIN_PARTIALS = 1 << 13, /* for a decode with its drafts, however few the threads */
    MAX_PARTIALS = 1 << 17,
};

Rope read_rope(Transformer *model, PyObject *fields, int columns) {
    if (fields == Py_None) return (Rope){0};
    ArraySpec spec = {"frequencies", 'f', 1, {ANY}};
    const float *frequencies = borrow(&model->buffers, field(fields, "frequencies"), &spec);
    Rope rope = {frequencies, 0, (int)spec.shape[0], float_field(fields, "magnitude")};
    if (require(within(rope.pairs, 1, columns / 2), "frequencies must fit in a head"))
        model->widest_rotation = max(model->widest_rotation, 2 * rope.pairs);
    return rope;
}

KVCache read_pages(Transformer *model, PyObject *fields, KVCache cache, int heads, int columns) {
    static const char *const names[] = {"float16", "int16", "int8", NULL};
    cache.type = choice_field(fields, "cache_dtype", names);
    cache.hadamard_size = columns & -columns;
    require(cache.type != KV_F16 || !cache.by_token,
            "latent and sparse attention must have a cache of integers");
    Py_ssize_t values = (Py_ssize_t)(page_bytes(cache) / kv_type_size(cache.type));
    ArraySpec spec = {
        "cache", "ehb" [cache.type], 3, { heads, cache.pages, values }, .writable = true};
    cache.data = borrow(&model->buffers, field(fields, "cache"), &spec);
    cache.pages = (int)spec.shape[1];
    require(cache.pages > 0, "a cache must have a page");
    require((uintptr_t)cache.data % _Alignof(KVScales) == 0, "arrays must be aligned");
    return cache;
}

void read_cache(Transformer *model, Attention *a, PyObject *fields, int token_size, bool by_token) {
    KVCache cache = {.pages = ANY, .token_size = token_size, .by_token = by_token};
    a->cache = read_pages(model, fields, cache, a->kv_heads, a->head_dim | a->value_dim);
    a->span = a->cache.type == KV_F16 ? round_up(model->max_context, STRIP) : SPAN;
    a->tile_rows = model->kernels->tile_rows;
    PagePool *pool = a->window ? &model->sliding : &model->full;
    pool->pages = pool->pages ? min(pool->pages, a->cache.pages) : a->cache.pages;
    pool->window = max(pool->window, a->window);
}

/* The parts that grow with the context are used from their start, so they take memory only for the
 * contexts that have run. */
AttentionScratch take_attention_scratch(const Attention *a, Arena *arena) {
    AttentionScratch s = {0};
    int threads = arena->threads,
        partial_size = PARTIAL_HEADER + round_up(a->value_dim, MAX_STRIPS * STRIP);
    /* With more decodes than threads, the threads are busy without sharing any. */
    long long wanted = (long long)threads * a->heads * ceil_div(arena->max_context, a->span);
    s.max_partials = wanted < MAX_PARTIALS ? (int)wanted : MAX_PARTIALS;
    if (arena->max_context > a->span) s.max_partials = max(s.max_partials, MIN_PARTIALS);

    size_t queries = (size_t)arena->max_rows * (size_t)(a->heads / a->kv_heads);
    s.tiles = take_bytes(arena, queries * sizeof(QueryTile));
    s.parts = take_bytes(arena, (queries + (size_t)s.max_partials) * sizeof(TilePart));
    s.merges = take_bytes(arena, queries * sizeof(TilePart));
    int passes = ceil_div(MAX_TILE_QUERIES, a->tile_rows);
    s.inputs_per_thread = (size_t)(passes * a->head_dim + a->span) / STRIP + MAX_STRIPS;
    s.inputs = take_bytes(arena, threads * s.inputs_per_thread * sizeof(Inputs));
    s.own = take_rows(arena, threads * (MAX_TILE_QUERIES + MAX_TILE_ROWS), partial_size, false);
    if (a->cache.by_token) {
        s.strips = (KVCache){NULL, a->cache.type, SPAN / STRIP, a->head_dim + a->value_dim};
        s.strips.data =
            take_bytes(arena, (size_t)(threads * s.strips.pages) * page_bytes(s.strips));
    }
    if (a->indexer.top_k) {
        size_t chosen = (size_t)arena->max_rows * (size_t)(a->indexer.top_k + 1);
        s.chosen = take_bytes(arena, chosen * sizeof(int32_t));
        s.block_scores =
            take_rows(arena, threads, arena->max_context / a->indexer.block_size + PANEL, false);
    }
    s.partials = take_rows(arena, s.max_partials, partial_size, false);
    return s;
}

void run_rope_and_cache(Pass *pass, AttentionJob *job) {
    const Transformer *model = pass->model;
    const Attention *a = job->attention;
    job->rotations = model->scratch.rotations;
    job->has_rotations = a->rope.frequencies == pass->frequencies;
    job->row_info = model->scratch.row_info;
    job->pages = a->window ? pass->batch->window_pages : pass->batch->pages;
    job->rows = pass->rows;
    job->row_parts = job->has_rotations && job->rows < model->threads ? a->kv_heads : 1;
    run_by_rows(model, model->kernels->rope_and_cache, job, job->rows * job->row_parts);
    if (a->rope.frequencies) pass->frequencies = a->rope.frequencies;
    if (a->indexer.top_k) run_by_rows(model, model->kernels->cache_index_keys, job, job->rows);
}

/* Large tiles read the cache least often, and small ones keep more threads busy. Spans keep them
 * busy too, if there is room for all their partials. */
static int queries_per_tile(const Transformer *model, const AttentionJob *job) {
    const Attention *a = job->attention;
    if (a->cache.by_token) return MAX_TILE_QUERIES; /* each tile pays for a copy */
    long long partials = 0;
    for (int row = 0; row < job->rows; row++) {
        RowInfo info = job->row_info[row];
        int first = first_visible(info.position, a->window) / a->span;
        partials += (long long)a->heads * (last_visible(a, info) / a->span - first + 1);
    }
    int work = partials <= job->scratch.max_partials ? (int)partials : job->rows * a->heads;
    int share = ceil_div(work, model->threads * ITEMS_PER_THREAD);
    return min(round_up(share, a->tile_rows), MAX_TILE_QUERIES);
}

/* Cuts each sequence's queries under one KV head into tiles, and returns their number. */
static int cut_tiles(const AttentionJob *job, int size) {
    const Attention *a = job->attention;
    const RowInfo *info = job->row_info;
    int group = a->heads / a->kv_heads, tiles = 0, query = 0;
    for (int row = 1; row <= job->rows; row++) {
        if (row < job->rows && info[row].sequence == info[row - 1].sequence &&
            !is_sparse(&a->indexer, info[row]))
            continue;
        for (int count; query < row * group; query += count) {
            count = min(size, row * group - query);
            int first = first_visible(info[query / group].position, a->window) / a->span;
            int last = last_visible(a, info[(query + count - 1) / group]) / a->span;
            job->scratch.tiles[tiles++] = (QueryTile){query, count, first, last - first + 1, -1};
        }
    }
    return tiles;
}

/* Lists the items. Threads share a tile, a span each, if it is too much work for one of them. */
static void share_tiles(AttentionJob *job, int tiles, int threads) {
    const AttentionScratch *s = &job->scratch;
    long long total = 0, kv_heads = job->attention->kv_heads;
    for (int t = 0; t < tiles; t++) total += kv_heads * s->tiles[t].count * s->tiles[t].spans;

    job->num_parts = job->num_merges = 0;
    for (int t = 0, used = 0; t < tiles; t++) {
        QueryTile *tile = &s->tiles[t];
        long long work = (long long)tile->count * tile->spans;
        bool is_shared = threads > 1 && tile->spans > 1 &&
                         work * threads * ITEMS_PER_THREAD > total &&
                         used + work * kv_heads <= s->max_partials;
        for (int span = 0; span < (is_shared ? tile->spans : 1); span++)
            s->parts[job->num_parts++] = (TilePart){t, span};
        if (!is_shared) continue;
        for (int query = 0; query < tile->count; query++)
            s->merges[job->num_merges++] = (TilePart){t, query};
        tile->partials = used;
        used += (int)(work * kv_heads);
    }
}

void run_attention(const Pass *pass, AttentionJob *job) {
    const Transformer *model = pass->model;
    const Attention *a = job->attention;
    job->rows = pass->rows;
    if (a->indexer.top_k) pool_run(model->pool, model->kernels->choose_blocks, job, job->rows);
    share_tiles(job, cut_tiles(job, queries_per_tile(model, job)), model->threads);
    job->has_long_shares = job->num_parts * a->kv_heads >= ITEMS_PER_THREAD * model->threads;
    pool_run(model->pool, model->kernels->attend, job, job->num_parts * a->kv_heads);
    pool_run(model->pool, model->kernels->merge_spans, job, job->num_merges * a->kv_heads);
}
