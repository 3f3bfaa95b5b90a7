/* Winograd's inner product, which gets two products from one multiplication:
 *
 *     x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1
 *
 * The sums of x0 x1 and of w0 w1 are the row's and the output's "terms", which are computed once.
 * Zen multiplies on two of its four vector pipes, so the additions run on pipes that were idle.
 *
 * int16.h and winograd_q4_k.h apply it to integers. It holds modulo 2^32, so only the result has to
 * fit, and that is the same integer as a plain product's.
 */
#pragma once

#if defined(USES_WINOGRAD)
enum { BUILDS_WINOGRAD = true };

/* An input must leave room in its byte for a quantised weight, so against Q4_K it is rounded to 120
 * levels each way, not 127. That is still finer than llama.cpp's rounding for Q4_K, but would not
 * be for Q4_0. Wider weights would leave too few levels.
 *
 * The rounding depends on the build alone, so that a build gives the same bits on every CPU. */
INLINE bool rounds_for_winograd(const Matrix *w) {
    return w->type == QUANTISED ? w->encoding == Q4_K : w->i16_terms != NULL;
}

INLINE bool uses_winograd(const Matrix *w) { return USES_WINOGRAD && rounds_for_winograd(w); }
#else
enum { BUILDS_WINOGRAD = false };

INLINE bool rounds_for_winograd(const Matrix *w) { return false; }
INLINE bool uses_winograd(const Matrix *w) { return false; }
#endif
