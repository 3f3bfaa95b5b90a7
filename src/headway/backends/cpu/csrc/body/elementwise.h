/* Operations on each value alone. */
#pragma once

INLINE vec elementwise_result(const ElementwiseJob *job, int row, int column) {
    vec x = load(row_at(job->x, row) + column);
    switch (job->operation) {
    case SUM:
        return x + load(row_at(job->y, row) + column);
    case MULTIPLY:
        return x * load(row_at(job->y, row) + column);
    case SCALE:
        return x * job->factor;
    case SCALED_SILU:
        return activate(SILU, x * job->factor);
    case SOFT_CAP:
        break;
    }
    vec tanh = 1.0f - 2.0f / (1.0f + exponential(x * (2.0f / job->factor)));
    return tanh * job->factor + (x - x); /* the sampler must still see a value that is not finite */
}

static void elementwise(const void *argument, int row, int thread) {
    const ElementwiseJob job = *(const ElementwiseJob *)argument;
    for (int c = 0; c < job.width; c += LANES)
        store(row_at(job.x, row) + c, elementwise_result(&job, row, c));
}
