/* Sampling, as backends/sampling.py defines it. Nothing is sorted: each filter is a threshold on a
 * token's weight, found by bisection. */
#pragma once

/* The largest logit, or NaN if any is NaN. */
static float top_logit(const float *logits, int width) {
    vec tops[PANEL_VECS];
    ivec nans = {0};
    UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++) tops[j] = splat(-INFINITY);
    for (int i = 0; i < width; i += PANEL) {
        UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++) {
            vec v = load(logits + i + j * LANES);
            nans |= v != v;
            tops[j] = larger(tops[j], v);
        }
    }
    UNROLLED_FOR (int j = 1; j < PANEL_VECS; j++) tops[0] = larger(tops[0], tops[j]);
    return lane_sum(keep(nans, splat(1))) > 0 ? NAN : lane_max(tops[0]);
}

/* The number, or else the sum, of the weights that reach `threshold`. */
INLINE float measure(const float *weights, int width, float threshold, bool count) {
    vec sums[PANEL_VECS] = {0};
    for (int i = 0; i < width; i += PANEL) {
        UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++) {
            vec v = load(weights + i + j * LANES);
            sums[j] += keep(v >= splat(threshold), count ? splat(1) : v);
        }
    }
    UNROLLED_FOR (int j = 1; j < PANEL_VECS; j++) sums[0] += sums[j];
    return lane_sum(sums[0]);
}

/* The highest threshold, from `threshold` up to 1, whose measure still reaches `goal`. */
INLINE float raise_threshold(const float *weights, int width, float threshold, float goal,
                             bool count) {
    union {
        float value;
        uint32_t bits;
    } low = {threshold}, high = {1.0f}, middle;
    while (low.bits < high.bits) { /* positive floats are ordered as their bits are */
        middle.bits = (low.bits + high.bits + 1) / 2;
        if (measure(weights, width, middle.value, count) >= goal) low = middle;
        else high.bits = middle.bits - 1;
    }
    return low.value;
}

/* The first id at which the running sum of the weights that reach `threshold` passes `uniform`. */
static int pick(const float *weights, int width, float threshold, float uniform) {
    double total = 0, before = 0;
    for (int i = 0; i < width; i += PANEL) total += measure(weights + i, PANEL, threshold, false);
    double goal = total * uniform;

    int block = 0, token = -1;
    for (; block + PANEL < width; block += PANEL) {
        double after = before + measure(weights + block, PANEL, threshold, false);
        if (after > goal) break;
        before = after;
    }
    for (int i = block; i < block + PANEL && before <= goal; i++) {
        if (weights[i] >= threshold) {
            token = i;
            before += weights[i];
        }
    }
    return token;
}

static int sample_token(float *logits, int width, Sampling sampling) {
    float top = top_logit(logits, width);
    if (!isfinite(top)) return -1;
    if (sampling.temperature == 0) {
        int token = 0;
        while (logits[token] != top) token++;
        return token;
    }

    float *weights = logits, threshold = fmaxf(sampling.min_p, 1e-30f);
    for (int i = 0; i < width; i += LANES)
        store(weights + i, exponential((load(logits + i) - top) / sampling.temperature));
    if (sampling.top_k > 0)
        threshold = raise_threshold(weights, width, threshold, sampling.top_k, true);
    if (sampling.top_p < 1) {
        float goal = sampling.top_p * measure(weights, width, threshold, false);
        threshold = raise_threshold(weights, width, threshold, goal, false);
    }
    return pick(weights, width, threshold, sampling.uniform);
}

static void apply_mask(float *logits, int width, const uint32_t *mask) {
    uvec lane_bits;
    UNROLLED_FOR (int i = 0; i < LANES; i++) lane_bits[i] = 1u << i;
    for (int i = 0; i < width; i += LANES) {
        ivec allowed = (mask[i / 32] >> i % 32 & lane_bits) != 0;
        store(logits + i, choose(allowed, load(logits + i), splat(-INFINITY)));
    }
}

static void sample(const void *argument, int row, int thread) {
    const SampleJob *job = argument;
    float *logits = row_at(job->logits, row);
    if (job->masks) apply_mask(logits, job->width, job->masks + (size_t)row * job->width / 32);
    job->tokens[row] = sample_token(logits, job->width, job->samplings[row]);
}
