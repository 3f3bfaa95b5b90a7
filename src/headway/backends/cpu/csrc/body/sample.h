/* Sampling, as backends/sampling.py defines it. Nothing is sorted: each filter is a threshold on a
 * token's weight, found by bisection. */
#pragma once

enum { MAX_SPANS = 1024 };

/* A row of logits or of weights, cut into spans of whole panels. Few spans hold a weight that
 * passes a filter. The others would add only zeros to a sum, so they are skipped. */
typedef struct {
    float *values;
    int width, span;
    float tops[MAX_SPANS]; /* each span's largest value */
} Spans;

/* Finds each span's largest value. Returns the largest of all, or NaN if any value is NaN. */
static float find_tops(Spans *row) {
    float top = -INFINITY;
    ivec nans = {0};
    for (int start = 0, s = 0; start < row->width; start += row->span, s++) {
        vec tops = splat(-INFINITY);
        for (int i = start, end = min(start + row->span, row->width); i < end; i += LANES) {
            vec v = load(row->values + i);
            nans |= v != v;
            tops = larger(tops, v);
        }
        row->tops[s] = lane_max(tops);
        top = row->tops[s] > top ? row->tops[s] : top;
    }
    return lane_sum(keep(nans, splat(1))) > 0 ? NAN : top;
}

/* Runs its body for the first id `i` of each panel that may hold a value that reaches `least`. */
#define FOR_PANELS_REACHING(i, row, least)                                                         \
    for (int start = 0, s = 0; start < (row)->width; start += (row)->span, s++)                    \
        if ((row)->tops[s] >= (least))                                                             \
            for (int i = start, end = min(start + (row)->span, (row)->width); i < end; i += PANEL)

/* Adds the number, or else the sum, of a panel's weights that reach `threshold`. */
INLINE void add_reaching(vec sums[PANEL_VECS], const float *weights, float threshold, bool count) {
    UNROLLED_FOR (int j = 0; j < PANEL_VECS; j++) {
        vec v = load(weights + j * LANES);
        sums[j] += keep(v >= splat(threshold), count ? splat(1) : v);
    }
}

INLINE float panel_sum(vec sums[PANEL_VECS]) {
    UNROLLED_FOR (int j = 1; j < PANEL_VECS; j++) sums[0] += sums[j];
    return lane_sum(sums[0]);
}

INLINE float measure(const Spans *weights, float threshold, bool count) {
    vec sums[PANEL_VECS] = {0};
    FOR_PANELS_REACHING (i, weights, threshold)
        add_reaching(sums, weights->values + i, threshold, count);
    return panel_sum(sums);
}

INLINE float measure_panel(const float *weights, float threshold) {
    vec sums[PANEL_VECS] = {0};
    add_reaching(sums, weights, threshold, false);
    return panel_sum(sums);
}

/* The highest threshold, from `threshold` up to 1, whose measure still reaches `goal`. */
INLINE float raise_threshold(const Spans *weights, float threshold, float goal, bool count) {
    union {
        float value;
        uint32_t bits;
    } low = {threshold}, high = {1.0f}, middle;
    while (low.bits < high.bits) { /* positive floats are ordered as their bits are */
        middle.bits = (low.bits + high.bits + 1) / 2;
        if (measure(weights, middle.value, count) >= goal) low = middle;
        else high.bits = middle.bits - 1;
    }
    return low.value;
}

/* The first id at which the running sum of the weights that reach `threshold` passes `uniform`. */
static int pick(const Spans *row, float threshold, float uniform) {
    const float *weights = row->values;
    double total = 0, before = 0;
    FOR_PANELS_REACHING (i, row, threshold) total += measure_panel(weights + i, threshold);
    double goal = total * uniform;

    int token = -1;
    FOR_PANELS_REACHING (first, row, threshold) {
        double after = before + measure_panel(weights + first, threshold);
        if (after <= goal) {
            before = after;
            continue;
        }
        for (int i = first; i < first + PANEL && before <= goal; i++)
            if (weights[i] >= threshold) before += weights[token = i];
        return token;
    }
    return token;
}

static int sample_token(float *logits, int width, Sampling sampling) {
    Spans row;
    row.values = logits;
    row.width = width;
    row.span = max(round_up(ceil_div(width, MAX_SPANS), PANEL), 8 * PANEL);
    float top = find_tops(&row);
    if (!isfinite(top)) return -1;
    if (sampling.temperature == 0) {
        int span = 0;
        while (row.tops[span] != top) span++;
        int token = span * row.span;
        while (logits[token] != top) token++;
        return token;
    }

    for (int i = 0; i < width; i += LANES)
        store(logits + i, exponential((load(logits + i) - top) / sampling.temperature));
    find_tops(&row);
    float threshold = fmaxf(sampling.min_p, 1e-30f);
    if (sampling.top_k > 0) threshold = raise_threshold(&row, threshold, sampling.top_k, true);
    if (sampling.top_p < 1) {
        float goal = sampling.top_p * measure(&row, threshold, false);
        threshold = raise_threshold(&row, threshold, goal, false);
    }
    return pick(&row, threshold, sampling.uniform);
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
