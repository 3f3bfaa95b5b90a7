/* The kernels that go row by row: norms, conversions, and the rotation that fills the KV cache. */
#pragma once

static float inverse_rms(const float *x, int width, int size, float eps) {
    vec squares = splat(0);
    for (int c = 0; c < width; c += LANES)
        squares = multiply_add(load(x + c), load(x + c), squares);
    return 1.0f / sqrtf(lane_sum(squares) / (float)size + eps);
}

static void norm(const void *argument, int item, int thread) {
    (void)thread;
    const Norm job = *(const Norm *)argument;
    for (int row = item * ROWS_PER_ITEM; row < min((item + 1) * ROWS_PER_ITEM, job.rows); row++) {
        const float *x = row_at(job.x, row);
        float scale = inverse_rms(x, job.width, job.size, job.eps);
        for (int c = 0; c < job.width; c += LANES) {
            vec v = load(x + c) * scale * load(job.gain + c);
            put(job.out, row, c, job.add ? load(row_at(job.out, row) + c) + v : v);
        }
    }
}

static void layer_norm(const void *argument, int item, int thread) {
    (void)thread;
    const LayerNorm job = *(const LayerNorm *)argument;
    for (int row = item * ROWS_PER_ITEM; row < min((item + 1) * ROWS_PER_ITEM, job.rows); row++) {
        float *x = row_at(job.x, row);
        vec total = splat(0);
        for (int c = 0; c < job.width; c += LANES) total += load(x + c);
        float mean = lane_sum(total) / (float)job.width;
        for (int c = 0; c < job.width; c += LANES) store(x + c, load(x + c) - mean);
        float scale = inverse_rms(x, job.width, job.width, job.eps);
        for (int c = 0; c < job.width; c += LANES) {
            vec v = multiply_add(load(x + c) * scale, load(job.gain + c), load(job.bias + c));
            store(x + c, v);
            if (job.copy.narrow) put(job.copy, row, c, v);
        }
    }
}

static void convert_row(const Conversion *job, int row) {
    const float *x = row_at(job->x, row);
    int width = job->w->inputs;
    if (job->w->type == QUANTISED) {
        Block *block = blocks_at(job->out, row);
        for (int c = 0; c < width; c += BLOCK, block += BLOCK_ROWS)
            round_block(block, x + c, digits_for(job->w->bits));
        return;
    }
#if DOTS_I16
    float scale = I16_LENGTH * inverse_rms(x, width, 1, 1e-30f);
    for (int c = 0; c < width; c += LANES)
        store_i16((half *)row_at(job->out, row) + c, load(x + c) * scale);
    *unit_at(job->out, row) = 1.0f / scale; /* which carries NaN on, as no integer can */
#else
    for (int c = 0; c < width; c += LANES) put(job->out, row, c, load(x + c));
#endif
}

static void convert(const void *argument, int item, int thread) {
    (void)thread;
    const Conversion job = *(const Conversion *)argument;
    for (int row = item * ROWS_PER_ITEM; row < min((item + 1) * ROWS_PER_ITEM, job.rows); row++)
        convert_row(&job, row);
}

static void rotate_head(float *restrict x, const float *restrict rotation, const float *gain,
                        int head_dim, float eps) {
    if (gain) {
        float scale = inverse_rms(x, head_dim, head_dim, eps);
        for (int d = 0; d < head_dim; d += LANES)
            store(x + d, load(x + d) * scale * load(gain + d));
    }
    int pairs = rotation ? head_dim / 2 : 0;
    for (int d = 0; d < pairs; d++) {
        float a = x[d], b = x[pairs + d], cosine = rotation[d], sine = rotation[pairs + d];
        x[d] = a * cosine - b * sine;
        x[pairs + d] = b * cosine + a * sine;
    }
}

INLINE void store_clamped_f16(half *to, vec v) {
    store_f16(to, larger(smaller(v, splat(65504.0f)), splat(-65504.0f)));
}

static void cache_head(Cache cache, int head, Place place, const float *key, const float *value) {
    int page = place.pages[place.position / STRIP], slot = place.position % STRIP;
    half *keys = keys_at(cache, head, page), *values = values_at(cache, head, page);
    for (int d = 0; d < cache.head_dim; d += LANES) {
        half lanes[LANES];
        store_clamped_f16(lanes, load(key + d));
        UNROLLED_FOR (int i = 0; i < LANES; i++) keys[(d + i) * STRIP + slot] = lanes[i];
        store_clamped_f16(values + (d / STRIP * STRIP + slot) * STRIP + d % STRIP, load(value + d));
    }
}

static void rotate(const void *argument, int item, int thread) {
    (void)thread;
    const Rotation job = *(const Rotation *)argument;
    int head_dim = job.cache.head_dim;
    for (int row = item * ROWS_PER_ITEM; row < min((item + 1) * ROWS_PER_ITEM, job.rows); row++) {
        float *q = row_at(job.qkv, row), *k = q + job.heads * head_dim;
        const float *v = k + job.kv_heads * head_dim;
        const float *rotation = job.rotations.data ? row_at(job.rotations, row) : NULL;
        if (job.bias)
            for (int c = 0; c < (job.heads + 2 * job.kv_heads) * head_dim; c += LANES)
                store(q + c, load(q + c) + load(job.bias + c));
        for (int h = 0; h < job.heads; h++)
            rotate_head(q + h * head_dim, rotation, job.q_gain, head_dim, job.eps);
        for (int h = 0; h < job.kv_heads; h++) {
            rotate_head(k + h * head_dim, rotation, job.k_gain, head_dim, job.eps);
            cache_head(job.cache, h, job.places[row], k + h * head_dim, v + h * head_dim);
        }
    }
}
