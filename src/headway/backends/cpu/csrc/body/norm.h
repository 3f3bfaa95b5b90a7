/* RMS and layer norms. */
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

static void norm(const void *argument, int row, int thread) {
    const NormJob job = *(const NormJob *)argument;
    if (job.norm.kind == LAYER_NORM) norm_row(&job, row, true);
    else norm_row(&job, row, false);
}
