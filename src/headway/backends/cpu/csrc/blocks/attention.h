/* The paged KV cache, and the jobs of the attention kernels. */
#pragma once

#include "../rows.h"

enum {
    MAX_HEAD_DIM = 1024,
    SPAN = 256,            /* positions that share one softmax */
    MAX_STRIPS = 4,        /* that the inner loop takes at once, which may run past a row's end */
    MAX_TILE_QUERIES = 96, /* queries that read a span while it is in a core's cache */
};

/* Decoders store integers. Encoders store float16, which has no scales and is never `by_token`. */
typedef enum { KV_F16, KV_I16, KV_I8, KV_TYPES } KVType;

static inline size_t kv_type_size(KVType type) { return type == KV_I8 ? 1 : 2; }

/* What one token's integers are multiplied by, in bfloat16. */
typedef struct {
    half key, value;
} KVScales;

/* One layer's keys and values, as (kv_heads, pages) pages. A page has STRIP * token_size values,
 * and then STRIP KVScales.
 *
 * A page is usually in the form that the inner loop reads: its keys as (head_dim, token), and then
 * its values as (value_dim / STRIP, token, STRIP). Both are strips. With integers, each two rows of
 * a strip are interleaved, so that a column's pair lies side by side.
 *
 * A cache `by_token` has pages of (token, token_size) instead, and is copied into strips a span at
 * a time. A token starts with its value and ends with its key. So the two can overlap, as in latent
 * attention, and a few tokens can be read without the rest of their page, as in sparse attention.
 * Columns that overlap have the value's scale.
 */
typedef struct {
    char *data;
    KVType type;
    int pages, token_size;
    int hadamard_size; /* in int8, the columns that one Hadamard transform mixes */
    bool by_token;
} KVCache;

static inline size_t page_bytes(KVCache cache) {
    size_t scales = cache.type == KV_F16 ? 0 : sizeof(KVScales);
    return STRIP * ((size_t)cache.token_size * kv_type_size(cache.type) + scales);
}

static inline char *page_at(KVCache cache, int head, int page) {
    return cache.data + ((size_t)head * cache.pages + page) * page_bytes(cache);
}

static inline char *token_at(KVCache cache, char *page, int slot) {
    return page + (size_t)(slot * cache.token_size) * kv_type_size(cache.type);
}

static inline KVScales *scales_of(KVCache cache, char *page) {
    return (KVScales *)token_at(cache, page, STRIP);
}

/* Each sequence's KV pages, indexed by position / STRIP. */
typedef struct {
    const int32_t *data; /* (sequences, width) */
    int width;
} PageTable;

static inline const int32_t *pages_of(PageTable table, int sequence) {
    return table.data + (size_t)sequence * (size_t)table.width;
}

/* Column first + i of a head pairs with column first + pairs + i. */
typedef struct {
    const float *frequencies; /* (pairs,), or NULL if nothing turns */
    int first, pairs;
    float magnitude;
} Rope;

/* Chooses the blocks of positions that each row attends to. */
typedef struct {
    int heads, head_dim;
    int block_size; /* divides STRIP */
    int top_k;      /* 0 if attention is not sparse */
    Norm q_norm, k_norm;
    /* Shares the attention's page table. A page is (STRIP + STRIP / block_size, head_dim): each
     * token's key as it was projected, and then the finished key of each complete block. The
     * blocks' scales take the place of the values'. */
    KVCache cache;
} Indexer;

typedef struct {
    int heads, kv_heads, head_dim;
    int value_dim;               /* at most head_dim */
    Norm q_norm, k_norm, v_norm; /* RMS norms of each head, or none */
    Rope rope;
    const float *sinks; /* (heads,), or NULL */
    float scale;
    bool causal;   /* if not, a row attends up to its sequence's last */
    int window;    /* 0 for none */
    int span;      /* SPAN, or in float16 a multiple of STRIP that covers the whole context */
    int tile_rows; /* the queries that the build's inner loop takes at once */
    KVCache cache; /* indexed by a batch's `window_pages` if there is a window, else its `pages` */
    Indexer indexer;
} Attention;

/* The first position that a query at `position` attends to. A window of 0 is no window. */
static inline int first_visible(int position, int window) {
    return window ? max(0, position - window + 1) : 0;
}

/* Whether a row has more complete blocks than it may attend to. */
static inline bool is_sparse(const Indexer *indexer, RowInfo row) {
    return indexer->top_k && (row.position + 1) / indexer->block_size > indexer->top_k;
}

/* A sparse row counts only its chosen positions, as if they were the whole sequence. */
static inline int last_visible(const Attention *a, RowInfo row) {
    int block_size = a->indexer.block_size;
    if (is_sparse(&a->indexer, row))
        return a->indexer.top_k * block_size + (row.position + 1) % block_size - 1;
    return a->causal ? row.position : row.last_position;
}

/* One query's attention over some positions, before the division by `total`. Each position's weight
 * is e^(scale * score - top). It lies in a row of PARTIAL_HEADER + value_dim floats. */
enum { PARTIAL_HEADER = STRIP };
typedef struct {
    float top;
    float total; /* of the weights, or 0 if there was no position */
    _Alignas(PARTIAL_HEADER * sizeof(float)) float values[];
} Partial;

/* What a tile multiplies one block of a page by: STRIP columns of its queries, or their weights for
 * the page's tokens. A word is a float, or two int16, which fill the first half of a row. */
typedef struct {
    uint32_t rows[MAX_TILE_ROWS][STRIP];
} Inputs;

/* Queries of one sequence that read one KV head together. Query q is head q % group of row
 * q / group, where a group is heads / kv_heads. A sparse row shares no tile with another row. */
typedef struct {
    int first, count;
    int first_span, spans; /* those that any of them sees */
    /* If threads share the tile, the first of its (kv_heads, spans, count) rows of `partials`.
     * Otherwise -1. */
    int partials;
} QueryTile;

/* One span of a shared tile for `attend`, or one query of it for `merge_spans`. */
typedef struct {
    int tile, index;
} TilePart;

typedef struct {
    QueryTile *tiles;
    TilePart *parts, *merges;
    Rows partials;
    int max_partials;
    /* These have a share for each thread. */
    Inputs *inputs; /* (threads, inputs_per_thread) an item's queries, and then a tile's scores */
    size_t inputs_per_thread;
    Rows own;          /* (threads * (MAX_TILE_QUERIES + MAX_TILE_ROWS)) more partials */
    KVCache strips;    /* one span of a cache that is `by_token`, with the thread as its head */
    int32_t *chosen;   /* (max_rows, top_k + 1) a sparse row's blocks, in ascending order */
    Rows block_scores; /* (threads, the longest context's blocks + PANEL) */
} AttentionScratch;

/* Paged attention, in phases:
 *
 *   rope_and_cache    normalises and rotates queries and keys in place, and caches keys and values
 *   cache_index_keys  does the same for the indexer's keys
 *   choose_blocks     fills in `chosen`
 *   attend            takes a whole tile, or one span of a shared tile, under one KV head
 *   merge_spans       finishes one query of a shared tile under one KV head
 *
 * An item of the first is one of a row's `row_parts`, and of the next two one row. */
typedef struct {
    const Attention *attention;
    Rows q;
    Rows out;  /* has a head's value_dim columns at the start of its head_dim, so it may be `q` */
    Rows k, v; /* may be the same, and have no data if another layer fills the cache */
    Rows gate; /* has no data if the output has no gate */
    Rows index_q, index_k;
    Rows rotations;     /* (rows, 2 * pairs) the cosines, then the sines */
    bool has_rotations; /* if not, `rope_and_cache` computes them */
    int row_parts;      /* 1, or kv_heads to let more threads than rows share them */
    const RowInfo *row_info;
    PageTable pages;
    AttentionScratch scratch;
    int rows, num_parts, num_merges;
    bool has_long_shares; /* whether a thread's next item is likely the one after its last */
} AttentionJob;

static inline int32_t *chosen_blocks(const AttentionJob *job, int row) {
    return job->scratch.chosen + (size_t)row * (size_t)(job->attention->indexer.top_k + 1);
}
