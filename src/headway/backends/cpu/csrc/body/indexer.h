/* Sparse attention's indexer: a key for each block of positions, and each row's best blocks. */
#pragma once

#include "kv_products.h"
#include "rope.h"

enum { INDEX_HEADS_AT_ONCE = TILE_ROWS < 4 ? TILE_ROWS : 4 };

/* Where a key lies in the indexer's cache. */
typedef struct {
    char *values;
    half *scale;
} IndexKey;

INLINE IndexKey index_key(const Indexer *indexer, const int32_t *pages, int position,
                          bool of_block) {
    char *page = page_at(indexer->cache, 0, pages[position / STRIP]);
    int slot = position % STRIP / (of_block ? indexer->block_size : 1);
    size_t key_bytes = (size_t)indexer->head_dim * kv_type_size(indexer->cache.type);
    KVScales *scales = scales_of(indexer->cache, page) + slot;
    return (IndexKey){page + (of_block * STRIP + slot) * key_bytes,
                      of_block ? &scales->value : &scales->key};
}

static void cache_index_key(const Indexer *indexer, IndexKey to, const float *key) {
    *to.scale = quantise_for_cache(indexer->cache, to.values, key, indexer->head_dim);
}

/* It reads the tokens' keys from the cache, so it rounds alike wherever a step ends. */
static void cache_block_key(const Attention *a, const int32_t *pages, int block) {
    const Indexer *indexer = &a->indexer;
    int first = block * indexer->block_size;
    float key[MAX_HEAD_DIM] = {0}, rotation[MAX_HEAD_DIM];
    for (int t = 0; t < indexer->block_size; t++) {
        IndexKey token = index_key(indexer, pages, first + t, false);
        float scale = scale_from(*token.scale) / (float)indexer->block_size;
        for (int d = 0; d < indexer->head_dim; d++)
            key[d] += scale * (indexer->cache.type == KV_I8 ? ((int8_t *)token.values)[d]
                                                            : ((int16_t *)token.values)[d]);
    }
    hadamard(key, indexer->head_dim, indexer->cache);
    fill_rotation(rotation, a->rope, first);
    normalise_and_rotate(key, indexer->head_dim, indexer->k_norm, a->rope, rotation);
    cache_index_key(indexer, index_key(indexer, pages, first, true), key);
}

/* The last row of a block in this batch caches all of them, so no item waits for another. */
static void cache_index_keys(const void *argument, int row, int thread) {
    const AttentionJob *job = argument;
    const Indexer *indexer = &job->attention->indexer;
    RowInfo info = job->row_info[row];
    int earlier = info.position % indexer->block_size;
    bool is_complete = earlier == indexer->block_size - 1;
    if (!is_complete && info.position < info.last_position) return;
    const int32_t *pages = pages_of(job->pages, info.sequence);
    for (int r = max(0, row - earlier); r <= row; r++)
        if (job->row_info[r].sequence == info.sequence)
            cache_index_key(indexer, index_key(indexer, pages, job->row_info[r].position, false),
                            row_at(job->index_k, r));
    if (is_complete) cache_block_key(job->attention, pages, info.position / indexer->block_size);
}

/* Scores TILE_STRIPS strips of blocks from the `first` on, repeating the `last` past it. */
INLINE void score_blocks(KVType type, float *scores, const Indexer *indexer, const float *q,
                         const int32_t *pages, int first, int last) {
    int head_dim = indexer->head_dim;
    _Alignas(64) char strips[TILE_STRIPS][MAX_HEAD_DIM * STRIP * sizeof(int16_t)];
    Inputs inputs[MAX_HEAD_DIM / STRIP];
    float key_scales[TILE_STRIPS * STRIP];
    for (int s = 0; s < TILE_STRIPS; s++) {
        const char *keys[STRIP];
        for (int b = 0; b < STRIP; b++) {
            int position = min(first + s * STRIP + b, last) * indexer->block_size;
            IndexKey key = index_key(indexer, pages, position, true);
            keys[b] = key.values;
            key_scales[s * STRIP + b] = scale_from(*key.scale);
        }
        put_keys(type, strips[s], keys, 0, head_dim);
    }
    vec totals[TILE_STRIPS * STRIP_VECS] = {0};
    for (int head = 0; head < indexer->heads; head += INDEX_HEADS_AT_ONCE) {
        const float *queries[INDEX_HEADS_AT_ONCE];
        UNROLLED_FOR (int r = 0; r < INDEX_HEADS_AT_ONCE; r++) {
            queries[r] = q + min(head + r, indexer->heads - 1) * head_dim;
            place_query(inputs, r, queries[r], head_dim, type);
        }
        StripSums sums;
        clear_sums(&sums, INDEX_HEADS_AT_ONCE, TILE_STRIPS);
        for (int i = 0; i < head_dim / STRIP; i++) {
            const char *blocks[TILE_STRIPS];
            UNROLLED_FOR (int s = 0; s < TILE_STRIPS; s++)
                blocks[s] = strips[s] + i * block_bytes(type);
            multiply_kv(&sums, type, INDEX_HEADS_AT_ONCE, TILE_STRIPS, inputs + i, blocks);
        }
        UNROLLED_FOR (int r = 0; r < INDEX_HEADS_AT_ONCE; r++)
            UNROLLED_FOR (int j = 0; j < TILE_STRIPS * STRIP_VECS; j++) {
                vec score = sum_as_floats(type, sums.v[r][j]) * load(key_scales + j * LANES) *
                            query_scale(queries[r], head_dim, type);
                if (head + r < indexer->heads) totals[j] += keep(score > splat(0), score);
            }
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
    for (int h = 0; h < indexer->heads; h++) {
        float *head = q + h * indexer->head_dim;
        normalise_and_rotate(head, indexer->head_dim, indexer->q_norm, a->rope, rotation);
        prepare_query(head, indexer->head_dim, indexer->cache);
    }
    float *scores = row_at(job->scratch.block_scores, thread);
    int complete = (info.position + 1) / indexer->block_size;
    for (int block = 0; block < complete; block += TILE_STRIPS * STRIP)
        WITH_INTEGER_TYPE(indexer->cache.type, score_blocks, scores, indexer, q,
                          pages_of(job->pages, info.sequence), block, complete - 1);
    int32_t *chosen = chosen_blocks(job, row);
    choose_largest(chosen, indexer->top_k, scores, complete);
    chosen[indexer->top_k] = complete;
}
