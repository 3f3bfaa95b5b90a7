/* The weighted sum of the experts' outputs. */
#pragma once

static void sum_mixture(const void *argument, int row, int thread) {
    enum { AHEAD = 4 * PANEL }; /* outputs are too short and scattered for the CPU's prefetchers */
    const MixtureJob job = *(const MixtureJob *)argument;
    const Choice *choices = job.choices + row * job.count;
    for (int column = 0; column < job.width; column += PANEL) {
        vec sums[PANEL_VECS] = {0};
        for (int k = 0; k < job.count; k++) {
            const float *y = choices[k].output + column;
            UNROLLED_FOR (int c = 0; c < PANEL; c += STRIP) __builtin_prefetch(y + AHEAD + c);
            UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++)
                sums[j] = multiply_add(splat(choices[k].weight), load(y + j * LANES), sums[j]);
        }
        UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++) {
            float *out = row_at(job.out, row) + column + j * LANES;
            store(out, job.adds ? load(out) + sums[j] * job.scale : sums[j] * job.scale);
        }
    }
}
