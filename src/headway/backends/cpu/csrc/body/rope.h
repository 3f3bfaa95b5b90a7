/* The first phase of attention: norms of heads, RoPE, and the writes to the KV cache. */
#pragma once

static void rotate_head(float *restrict x, const float *restrict rotation, Norm norm,
                        int head_dim) {
    if (norm.kind == RMS_NORM) {
        float inverse = inverse_rms(x, 0, head_dim, head_dim, norm.eps);
        for (int d = 0; d < head_dim; d += LANES)
            store(x + d, load(x + d) * inverse * load(norm.gain + d));
    }
    int pairs = rotation ? head_dim / 2 : 0;
    for (int d = 0; d < pairs; d++) {
        float a = x[d], b = x[pairs + d], cosine = rotation[d], sine = rotation[pairs + d];
        x[d] = a * cosine - b * sine;
        x[pairs + d] = b * cosine + a * sine;
    }
}

/* Clamps NaN too. Attention multiplies the values that a row may not see by zero, so NaN from a
 * later row, such as a draft that will be rejected, would otherwise reach the rows before it. */
INLINE void store_clamped_f16(half *to, vec v) {
    const vec top = splat(65504.0f);
    store_f16(to, larger(choose(v < top, v, top), -top));
}

static void cache_head(KVCache cache, int head, int page, int slot, const float *key,
                       const float *value) {
    half *keys = keys_at(cache, head, page), *values = values_at(cache, head, page);
    for (int d = 0; d < cache.head_dim; d += LANES) {
        half lanes[LANES];
        store_clamped_f16(lanes, load(key + d));
        UNROLLED_FOR (int i = 0; i < LANES; i++) keys[(d + i) * STRIP + slot] = lanes[i];
        store_clamped_f16(values + (d / STRIP * STRIP + slot) * STRIP + d % STRIP, load(value + d));
    }
}

static void rope_and_cache(const void *argument, int item, int thread) {
    const AttentionJob *job = argument;
    const Attention *a = job->block;
    int head_dim = a->head_dim;
    for (int row = item * ROWS_PER_ITEM; row < min((item + 1) * ROWS_PER_ITEM, job->rows); row++) {
        float *q = row_at(job->q, row), *k = row_at(job->k, row);
        const float *v = row_at(job->v, row);
        const float *rotation = a->frequencies ? row_at(job->rotations, row) : NULL;
        RowInfo info = job->row_info[row];
        int page = pages_of(job->pages, info.sequence)[info.position / STRIP];
        for (int h = 0; h < a->heads; h++, q += head_dim)
            rotate_head(q, rotation, a->q_norm, head_dim);
        for (int h = 0; h < a->kv_heads; h++, k += head_dim, v += head_dim) {
            rotate_head(k, rotation, a->k_norm, head_dim);
            cache_head(a->cache, h, page, info.position % STRIP, k, v);
        }
    }
}
