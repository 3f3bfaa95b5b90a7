/* The kernels for several residual streams. blocks/streams.h defines them. */
#pragma once

static void mix_streams(const void *argument, int row, int thread) {
    const StreamsJob job = *(const StreamsJob *)argument;
    const float *streams = row_at(job.streams, row), *gates = row_at(job.gates, row);
    for (int c = 0; c < job.width; c += LANES) {
        vec sum = splat(0);
        for (int at = c; at < job.count * job.width; at += job.width)
            sum = multiply_add(sigmoid(load(gates + at)), load(streams + at), sum);
        put(job.x, row, c, sum / (float)job.count);
    }
}

static void inject(const void *argument, int row, int thread) {
    const StreamsJob job = *(const StreamsJob *)argument;
    const float *x = row_at(job.x, row);
    float *stream = row_at(job.streams, row);
    for (int s = 0; s < job.count; s++, stream += job.width) {
        vec weight = 2.0f * sigmoid(splat(row_at(job.gates, row)[s] / (float)job.count));
        for (int c = 0; c < job.width; c += LANES)
            store(stream + c, multiply_add(weight, load(x + c), load(stream + c)));
    }
}

static void gate_by_match(const void *argument, int row, int thread) {
    const StreamsJob job = *(const StreamsJob *)argument;
    const float *x = row_at(job.x, row), *key = row_at(job.gates, row);
    float *query = row_at(job.streams, row);
    for (int s = 0; s < job.count; s++, query += job.width, key += job.width) {
        vec products = splat(0);
        for (int c = 0; c < job.width; c += LANES)
            products = multiply_add(load(query + c), load(key + c), products);
        float score = lane_sum(products) / sqrtf((float)job.width), size = fabsf(score);
        float root = score == 0 ? 0 : copysignf(sqrtf(size < 1e-6f ? 1e-6f : size), score);
        vec weight = sigmoid(splat(root));
        for (int c = 0; c < job.width; c += LANES) store(query + c, weight * load(x + c));
    }
}
