/* Sparse attention's indexer: a key for each block of positions, and each row's best blocks. */
#pragma once

#include "attention.h"
#include "rope.h"

enum { INDEX_HEADS_AT_ONCE = TILE_ROWS < 4 ? TILE_ROWS : 4 };

INLINE half *token_key(const Indexer *indexer, const int32_t *pages, int position) {
    return page_at(indexer->cache, 0, pages[position / STRIP]) +
           position % STRIP * indexer->head_dim;
}

INLINE half *block_key(const Indexer *indexer, const int32_t *pages, int block) {
    int position = block * indexer->block_size;
    return page_at(indexer->cache, 0, pages[position / STRIP]) +
           (STRIP + position % STRIP / indexer->block_size) * indexer->head_dim;
}

/* It reads the tokens' keys from the cache, so it rounds alike wherever a step ends. */
static void cache_block_key(const Attention *a, const int32_t *pages, int block) {
    const Indexer *indexer = &a->indexer;
    int first = block * indexer->block_size;
    float key[MAX_HEAD_DIM], rotation[MAX_HEAD_DIM];
    for (int d = 0; d < indexer->head_dim; d += LANES) {
        vec sum = splat(0);
        for (int t = 0; t < indexer->block_size; t++)
            sum += load_f16(token_key(indexer, pages, first + t) + d);
        store(key + d, sum / (float)indexer->block_size);
    }
    fill_rotation(rotation, a->rope, first);
    normalise_and_rotate(key, indexer->head_dim, indexer->k_norm, a->rope, rotation);
    cache_columns(block_key(indexer, pages, block), key, indexer->head_dim);
}

/* The last row of a block in this batch caches all of them, so no item waits for another. */
static void cache_index_keys(const void *argument, int item, int thread) {
    const AttentionJob *job = argument;
    const Indexer *indexer = &job->attention->indexer;
    for (int row = item * ROWS_PER_ITEM; row < min((item + 1) * ROWS_PER_ITEM, job->rows); row++) {
        RowInfo info = job->row_info[row];
        int earlier = info.position % indexer->block_size;
        bool is_complete = earlier == indexer->block_size - 1;
        if (!is_complete && info.position < info.last_position) continue;
        const int32_t *pages = pages_of(job->pages, info.sequence);
        for (int r = max(0, row - earlier); r <= row; r++)
            if (job->row_info[r].sequence == info.sequence)
                cache_columns(token_key(indexer, pages, job->row_info[r].position),
                              row_at(job->index_k, r), indexer->head_dim);
        if (is_complete)
            cache_block_key(job->attention, pages, info.position / indexer->block_size);
    }
}

/* Scores TILE_STRIPS strips of blocks from the `first` on, repeating the `last` past it. */
static void score_blocks(float *scores, const Indexer *indexer, const float *q,
                         const int32_t *pages, int first, int last) {
    _Alignas(64) half strips[TILE_STRIPS][MAX_HEAD_DIM * STRIP];
    Strips keys = page_strips(0);
    for (int s = 0; s < TILE_STRIPS; s++) {
        const half *blocks[STRIP];
        for (int b = 0; b < STRIP; b++)
            blocks[b] = block_key(indexer, pages, min(first + s * STRIP + b, last));
        transpose_tokens(strips[s], blocks, 0, indexer->head_dim);
        keys.at[s] = (const char *)strips[s];
    }
    vec totals[TILE_STRIPS * STRIP_VECS] = {0};
    for (int head = 0; head < indexer->heads; head += INDEX_HEADS_AT_ONCE) {
        const float *queries[INDEX_HEADS_AT_ONCE];
        UNROLLED_FOR (int r = 0; r < INDEX_HEADS_AT_ONCE; r++)
            queries[r] = q + min(head + r, indexer->heads - 1) * indexer->head_dim;
        Sums sums;
        clear(&sums, INDEX_HEADS_AT_ONCE, TILE_STRIPS);
        accumulate(&sums, INDEX_HEADS_AT_ONCE, TILE_STRIPS, F16, queries, keys,
                   (size_t)indexer->head_dim / GROUP * GROUP);
        UNROLLED_FOR (int r = 0; r < INDEX_HEADS_AT_ONCE; r++)
            UNROLLED_FOR (int j = 0; j < TILE_STRIPS * STRIP_VECS; j++)
                if (head + r < indexer->heads)
                    totals[j] += keep(sums.v[r][j] > splat(0), sums.v[r][j]);
    }
    memcpy(scores + first, totals, sizeof totals);
}

static int count_at_least(const float *scores, int count, float threshold) {
    int found = 0;
    for (int i = 0; i < count; i++) found += scores[i] >= threshold;
    return found;
}

/* Writes the indices of the `k` largest scores, in ascending order. No score is negative or NaN, so
 * their bits sort as they do, and the k-th largest can be found a bit at a time. */
static void choose_largest(int32_t *chosen, int k, const float *scores, int count) {
    union {
        uint32_t bits;
        float value;
    } kth = {0};
    for (uint32_t bit = 1u << 30; bit; bit >>= 1) {
        kth.bits |= bit;
        if (count_at_least(scores, count, kth.value) < k) kth.bits ^= bit;
    }
    int ties = k;
    for (int i = 0; i < count; i++) ties -= scores[i] > kth.value;
    for (int i = 0; i < count; i++)
        if (scores[i] > kth.value || (scores[i] == kth.value && ties-- > 0)) *chosen++ = i;
}

static void choose_blocks(const void *argument, int row, int thread) {
    const AttentionJob *job = argument;
    const Attention *a = job->attention;
    const Indexer *indexer = &a->indexer;
    RowInfo info = job->row_info[row];
    if (!is_sparse(indexer, info)) return;

    float *q = row_at(job->index_q, row), rotation[MAX_HEAD_DIM];
    fill_rotation(rotation, a->rope, info.position);
    for (int h = 0; h < indexer->heads; h++)
        normalise_and_rotate(q + h * indexer->head_dim, indexer->head_dim, indexer->q_norm, a->rope,
                             rotation);
    float *scores = row_at(job->scratch.block_scores, thread);
    int complete = (info.position + 1) / indexer->block_size;
    for (int block = 0; block < complete; block += TILE_STRIPS * STRIP)
        score_blocks(scores, indexer, q, pages_of(job->pages, info.sequence), block, complete - 1);
    int32_t *chosen = chosen_blocks(job, row);
    choose_largest(chosen, indexer->top_k, scores, complete);
    chosen[indexer->top_k] = complete;
}
