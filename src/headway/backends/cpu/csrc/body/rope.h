/* The first phase of attention: norms of heads, RoPE, and the writes to the KV cache. */
#pragma once

#include "kv_cache.h"

/* `out` may be `x`. Returns the result, which is `x` if there is no norm. */
static float *normalise_head(float *out, float *x, Norm norm, int head_dim) {
    if (norm.kind == NO_NORM) return x;
    float inverse = inverse_rms(x, 0, head_dim, head_dim, norm.eps);
    for (int d = 0; d < head_dim; d += LANES)
        store(out + d, load(x + d) * inverse * load(norm.gain + d));
    return out;
}

static void fill_rotation(float *rotation, Rope rope, int position) {
    for (int d = 0; d < rope.pairs; d++) {
        float angle = (float)position * rope.frequencies[d];
        rotation[d] = cosf(angle);
        rotation[rope.pairs + d] = sinf(angle);
    }
}

static void normalise_and_rotate(float *restrict x, int head_dim, Norm norm, Rope rope,
                                 const float *restrict rotation) {
    x = normalise_head(x, x, norm, head_dim) + rope.first;
    for (int d = 0, pairs = rope.pairs; d < pairs; d++) {
        float cosine = rotation[d] * rope.magnitude, sine = rotation[pairs + d] * rope.magnitude;
        float a = x[d], b = x[pairs + d];
        x[d] = a * cosine - b * sine;
        x[pairs + d] = b * cosine + a * sine;
    }
}

/* Caches a row's KV heads from `first` up to `end`. */
static void cache_heads(const AttentionJob *job, int row, int first, int end) {
    const Attention *a = job->attention;
    RowInfo info = job->row_info[row];
    int index = pages_of(job->pages, info.sequence)[info.position / STRIP];
    int slot = info.position % STRIP;
    for (int h = first; h < end; h++) {
        if (h + 1 < end) prefetch_slot(a, page_at(a->cache, h + 1, index), slot);
        char *page = page_at(a->cache, h, index);
        float *k = row_at(job->k, row) + h * a->head_dim;
        float *v = row_at(job->v, row) + h * a->value_dim, normed[MAX_HEAD_DIM];
        /* The value goes first, since it may be the key before its norm. */
        cache_value(a, page, slot, normalise_head(normed, v, a->v_norm, a->value_dim));
        normalise_and_rotate(k, a->head_dim, a->k_norm, a->rope, row_at(job->rotations, row));
        cache_key(a, page, slot, k);
    }
}

static void rope_and_cache(const void *argument, int item, int thread) {
    const AttentionJob *job = argument;
    const Attention *a = job->attention;
    int row = item / job->row_parts, part = item % job->row_parts;
    int heads = a->heads / job->row_parts, kv_heads = a->kv_heads / job->row_parts;
    float *rotation = row_at(job->rotations, row);
    if (!job->has_rotations) fill_rotation(rotation, a->rope, job->row_info[row].position);
    for (int h = part * heads; h < (part + 1) * heads; h++) {
        float *q = row_at(job->q, row) + h * a->head_dim;
        normalise_and_rotate(q, a->head_dim, a->q_norm, a->rope, rotation);
        prepare_query(q, a->head_dim, a->cache);
    }
    if (job->k.data) cache_heads(job, row, part * kv_heads, (part + 1) * kv_heads);
}
