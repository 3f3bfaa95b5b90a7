/* Controls of the cache and of denormals that x86 needs for speed. Elsewhere they change nothing:
 * Arm's cores compute with denormals at full speed, and notice a run of overwritten lines. */
#pragma once

typedef unsigned FloatMode;

#if defined(__x86_64__)
#include <xmmintrin.h>

/* Has this thread take denormals for zeros, and returns the mode to restore. */
INLINE FloatMode flush_denormals(void) {
    enum { DENORMALS_ARE_ZERO = 1 << 6, FLUSH_TO_ZERO = 1 << 15 };
    FloatMode mode = _mm_getcsr();
    _mm_setcsr(mode | DENORMALS_ARE_ZERO | FLUSH_TO_ZERO);
    return mode;
}

INLINE void restore_float_mode(FloatMode mode) { _mm_setcsr(mode); }

/* Writes an aligned vector straight to memory. No other thread may read it until this one has
 * called `finish_uncached_stores`. */
INLINE void store_uncached(void *to, vec v) {
#if LANES == 16
    _mm512_stream_ps(to, v);
#elif LANES == 8
    _mm256_stream_ps(to, v);
#else
    _mm_stream_ps(to, v);
#endif
}

INLINE void finish_uncached_stores(void) { _mm_sfence(); }

#else
INLINE FloatMode flush_denormals(void) { return 0; }
INLINE void restore_float_mode(FloatMode mode) {}
INLINE void store_uncached(void *to, vec v) { store(to, v); }
INLINE void finish_uncached_stores(void) {}
#endif
