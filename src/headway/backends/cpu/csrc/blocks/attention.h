/* The paged KV cache, and the jobs of the attention kernels. */
#pragma once

#include "../rows.h"

enum { MAX_HEAD_DIM = 512 };

/* One layer's keys and values: (kv_heads, pages, 2, head_dim * STRIP) in float16. A page's keys
 * are (head_dim, token) and its values (head_dim / STRIP, token, STRIP): both are strips. */
typedef struct {
    half *data;
    int pages, head_dim;
} KVCache;

static inline half *keys_at(KVCache cache, int head, int page) {
    return cache.data + ((size_t)head * cache.pages + page) * 2 * cache.head_dim * STRIP;
}

static inline half *values_at(KVCache cache, int head, int page) {
    return keys_at(cache, head, page) + cache.head_dim * STRIP;
}

/* Each sequence's KV pages, indexed by position / STRIP. */
typedef struct {
    const int32_t *data; /* (sequences, width) */
    int width;
} PageTable;

static inline const int32_t *pages_of(PageTable table, int sequence) {
    return table.data + (size_t)sequence * (size_t)table.width;
}

/* The first position that a query at `position` attends to. A window of 0 is no window. */
static inline int first_visible(int position, int window) {
    return window ? max(0, position - window + 1) : 0;
}

/* Column i of a head pairs with column i + pairs. */
typedef struct {
    const float *frequencies; /* (pairs,), or NULL if nothing turns */
    int pairs;
    float magnitude;
} Rope;

typedef struct {
    int heads, kv_heads, head_dim;
    Norm q_norm, k_norm, v_norm; /* RMS norms of each head, or none */
    Rope rope;
    const float *sinks; /* (heads,), or NULL */
    float scale;
    bool causal;   /* if not, a row attends up to its sequence's last */
    int window;    /* 0 for none */
    KVCache cache; /* indexed by a batch's `window_pages` if there is a window, else its `pages` */
} Attention;

/* Queries that read one KV head together. Query q is head q % group of row q / group, where a group
 * is heads / kv_heads. */
typedef struct {
    int first, count;
} QueryTile;

/* Paged attention, in two phases. `rope_and_cache` normalises and rotates queries and keys in place
 * and caches keys and values, ROWS_PER_ITEM rows to an item. An item of `attend` is one tile under
 * one KV head. */
typedef struct {
    const Attention *block;
    Rows out, q;
    Rows k, v;          /* may be the same, and have no data if another layer fills the cache */
    Rows gate;          /* has no data if the output has no gate */
    Rows rotations;     /* (rows, 2 * pairs) the cosines, then the sines */
    bool has_rotations; /* if not, `rope_and_cache` computes them */
    Rows scores;        /* scratch: (threads * MAX_TILE_ROWS, the longest context + PANEL) */
    const RowInfo *row_info;
    PageTable pages;
    const QueryTile *tiles;
    int rows, num_tiles;
} AttentionJob;
