/* Functions of vectors, over the primitives that each build defines. */
#pragma once

INLINE vec magnitude(vec x) { return (vec)((uvec)x & 0x7fffffff); }

/* e^x within 3e-7 of the true value. Exactly 0 below -64, which keeps denormals out of sums. */
INLINE vec exponential(vec x) {
    const vec rounder = splat(0x1.8p23f); /* adding it leaves the nearest integer in the low bits */
    ivec vanishes = x < splat(-64.0f);
    x = smaller(splat(80.0f), x);
    vec shifted = multiply_add(x, splat(1.44269504f), rounder);
    vec n = shifted - rounder;
    vec r = multiply_add(n, splat(-0.693359375f), x); /* ln 2 in two parts, the first exact */
    r = multiply_add(n, splat(2.12194440e-4f), r);
    vec series = splat(1.0f / 720);
    series = multiply_add(series, r, splat(1.0f / 120));
    series = multiply_add(series, r, splat(1.0f / 24));
    series = multiply_add(series, r, splat(1.0f / 6));
    series = multiply_add(series, r, splat(0.5f));
    series = multiply_add(series, r, splat(1.0f));
    series = multiply_add(series, r, splat(1.0f));
    return keep(~vanishes, series * (vec)(((uvec)shifted + 127) << 23));
}

INLINE vec sigmoid(vec x) { return 1.0f / (1.0f + exponential(-x)); }

/* Each activation is x * sigmoid(x * slope). (1 + tanh(u)) / 2 is sigmoid(2u). The exact GELU's
 * slope is a fit, which keeps the result within 3e-5 of the true one. */
INLINE vec activate(Activation activation, vec x) {
    vec u = x;
    if (activation == GELU_TANH) {
        u *= multiply_add(x * x, splat(0.0713548163f), splat(1.59576912f));
    } else if (activation == GELU) {
        vec square = smaller(splat(36.0f), x * x); /* further out the fit turns back */
        vec slope = multiply_add(square, splat(-7.03033577e-4f), splat(0.0740112920f));
        u *= multiply_add(square, slope, splat(1.59501577f));
    }
    return x / (1.0f + exponential(-u));
}

/* Writes the input of a later matmul, in the form that the matmul takes. */
INLINE void put(Rows rows, int row, int column, vec v) {
#if NARROWS
    if (rows.narrow) {
        store_bf16((half *)row_at(rows, row) + column, v);
        return;
    }
#endif
    store(row_at(rows, row) + column, v);
}

/* As lane_sum and lane_max, but quicker, and in another order. */
INLINE float tree_sum(vec v) {
    UNROLLED_FOR (int step = LANES / 2; step; step /= 2) v += swap_lanes(v, step);
    return v[0];
}

INLINE float tree_max(vec v) {
    UNROLLED_FOR (int step = LANES / 2; step; step /= 2) v = larger(v, swap_lanes(v, step));
    return v[0];
}
