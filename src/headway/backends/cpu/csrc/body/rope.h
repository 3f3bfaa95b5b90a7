/* The first phase of attention: norms of heads, RoPE, and the writes to the KV cache. */
#pragma once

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

static void rotate_head(float *restrict x, const float *restrict rotation, Rope rope) {
    for (int d = 0, pairs = rope.pairs; d < pairs; d++) {
        float cosine = rotation[d] * rope.magnitude, sine = rotation[pairs + d] * rope.magnitude;
        float a = x[d], b = x[pairs + d];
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

static void cache_key(half *keys, int slot, const float *key, int head_dim) {
    for (int d = 0; d < head_dim; d += LANES) {
        half lanes[LANES];
        store_clamped_f16(lanes, load(key + d));
        UNROLLED_FOR (int i = 0; i < LANES; i++) keys[(d + i) * STRIP + slot] = lanes[i];
    }
}

static void cache_value(half *values, int slot, const float *value, int head_dim) {
    for (int d = 0; d < head_dim; d += LANES)
        store_clamped_f16(values + (d / STRIP * STRIP + slot) * STRIP + d % STRIP, load(value + d));
}

static void cache_row(const AttentionJob *job, int row) {
    const Attention *a = job->block;
    RowInfo info = job->row_info[row];
    int page = pages_of(job->pages, info.sequence)[info.position / STRIP];
    int slot = info.position % STRIP, head_dim = a->head_dim;
    float *k = row_at(job->k, row), *v = row_at(job->v, row), normed[MAX_HEAD_DIM];
    for (int h = 0; h < a->kv_heads; h++, k += head_dim, v += head_dim) {
        /* The value goes first, since it may be the key before its norm. */
        const float *value = normalise_head(normed, v, a->v_norm, head_dim);
        cache_value(values_at(a->cache, h, page), slot, value, head_dim);
        rotate_head(normalise_head(k, k, a->k_norm, head_dim), row_at(job->rotations, row),
                    a->rope);
        cache_key(keys_at(a->cache, h, page), slot, k, head_dim);
    }
}

static void rope_and_cache(const void *argument, int item, int thread) {
    const AttentionJob *job = argument;
    const Attention *a = job->block;
    for (int row = item * ROWS_PER_ITEM; row < min((item + 1) * ROWS_PER_ITEM, job->rows); row++) {
        float *q = row_at(job->q, row), *rotation = row_at(job->rotations, row);
        if (!job->has_rotations) fill_rotation(rotation, a->rope, job->row_info[row].position);
        for (int h = 0; h < a->heads; h++, q += a->head_dim)
            rotate_head(normalise_head(q, q, a->q_norm, a->head_dim), rotation, a->rope);
        if (job->k.data) cache_row(job, row);
    }
}
