/* The kernels that go row by row: norms, conversions, and RoPE, which also fills the KV cache. */
#pragma once

/* 1 / sqrt(eps + the sum of (x - mean)^2 over `width` columns / size) */
INLINE float inverse_rms(const float *x, float mean, int width, int size, float eps) {
    vec squares = splat(0);
    for (int c = 0; c < width; c += LANES) {
        vec centred = load(x + c) - mean;
        squares = multiply_add(centred, centred, squares);
    }
    return 1.0f / sqrtf(lane_sum(squares) / (float)size + eps);
}

INLINE void norm_row(const NormJob *job, int row, bool is_layer_norm) {
    const float *x = row_at(job->x, row);
    float mean = 0;
    if (is_layer_norm) {
        vec total = splat(0);
        for (int c = 0; c < job->width; c += LANES) total += load(x + c);
        mean = lane_sum(total) / (float)job->size;
    }
    float inverse = inverse_rms(x, mean, job->width, job->size, job->norm.eps);
    for (int c = 0; c < job->width; c += LANES) {
        vec v = (load(x + c) - mean) * inverse, gain = load(job->norm.gain + c);
        v = is_layer_norm ? multiply_add(v, gain, load(job->norm.bias + c)) : v * gain;
        if (job->add) v = load(row_at(job->out, row) + c) + v * job->scale;
        put(job->out, row, c, v);
        if (NARROWS && job->copy.narrow) put(job->copy, row, c, v);
    }
}

static void norm(const void *argument, int item, int thread) {
    const NormJob job = *(const NormJob *)argument;
    for (int row = item * ROWS_PER_ITEM; row < min((item + 1) * ROWS_PER_ITEM, job.rows); row++) {
        if (job.norm.kind == LAYER_NORM) norm_row(&job, row, true);
        else norm_row(&job, row, false);
    }
}

static void convert_row(const ConvertJob *job, int row) {
    const float *x = row_at(job->x, row);
    int width = job->w->inputs;
    if (job->w->type == QUANTISED) {
        Block *block = blocks_at(job->out, row);
        for (int c = 0; c < width; c += BLOCK, block += BLOCK_ROWS)
            quantise_block(block, x + c, digits_for(job->w->bits));
        return;
    }
#if DOTS_I16
    float inverse = I16_LENGTH * inverse_rms(x, 0, width, 1, 1e-30f);
    for (int c = 0; c < width; c += LANES)
        store_i16((half *)row_at(job->out, row) + c, load(x + c) * inverse);
    *scale_at(job->out, row) = 1.0f / inverse; /* integers cannot hold NaN, so this passes it on */
#else
    for (int c = 0; c < width; c += LANES) put(job->out, row, c, load(x + c));
#endif
}

static void convert(const void *argument, int item, int thread) {
    const ConvertJob job = *(const ConvertJob *)argument;
    for (int row = item * ROWS_PER_ITEM; row < min((item + 1) * ROWS_PER_ITEM, job.rows); row++)
        convert_row(&job, row);
}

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
        float *q = row_at(job->qkv, row), *k = q + a->heads * head_dim;
        const float *v = k + a->kv_heads * head_dim;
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
