/* The kernels, as jobs that a thread pool runs item by item.
 *
 * The kernels are batch-invariant: every sum runs in one order whatever the number of rows, the
 * tiling or the threads. Sums are float32. The AVX-512 BF16 build also rounds the inputs of a
 * matmul with bfloat16 weights to bfloat16. With int16 weights the inputs are int16 too, and a
 * slice's sum is exact. With quantised weights the inputs are blocks of 8-bit values.
 */
#pragma once

#include "blocks/attention.h"
#include "blocks/experts.h"
#include "blocks/recurrent.h"
#include "blocks/streams.h"
#include "matrix.h"
#include "pool.h"

typedef struct {
    float temperature, top_k, top_p, min_p, uniform;
} Sampling;

/* Samples a token from each row, or -1 if the row holds NaN or infinity. An item is one row, which
 * is overwritten. */
typedef struct {
    int32_t *tokens;
    Rows logits;
    const Sampling *samplings; /* (rows,) */
    const uint32_t *masks;     /* (rows, width / 32) a bit for each allowed id, or NULL */
    int width;                 /* a multiple of PANEL; the padding holds minus infinity */
} SampleJob;

/* One build of the kernels. */
typedef struct {
    const char *name;
    bool (*supported)(void);
    int tile_rows;
    int (*converted_bytes)(const Matrix *w); /* of an input row, for quantised weights */
    bool (*converts_for)(const Matrix *a, const Matrix *b); /* see takes_same_input */
    bool narrows;              /* whether matmuls with bfloat16 weights take narrow rows */
    const char *encoder_dtype; /* the 16-bit type of an encoder's weights */

    /* Each kernel is described beside the struct of its job. */
    Work *convert, *matmul;   /* matrix.h */
    Work *round_weights;      /* matrix.h; NULL if matmuls cannot take int16 weights */
    Work *norm, *elementwise; /* rows.h */
    Work *rope_and_cache, *cache_index_keys, *choose_blocks; /* blocks/attention.h */
    Work *attend, *merge_spans;                              /* blocks/attention.h */
    Work *sum_mixture;                                       /* blocks/experts.h */
    Work *convolve, *delta_rule, *gated_norm;                /* blocks/recurrent.h */
    Work *mix_streams, *inject, *gate_by_match;              /* blocks/streams.h */
    Work *sample;                                            /* above */
} Kernels;

extern const Kernels portable_kernels;
#if defined(__aarch64__)
extern const Kernels neon_dotprod_kernels;
#elif defined(__x86_64__)
extern const Kernels avx2_kernels, avx512_kernels, avx512_vnni_kernels, avx512_bf16_kernels;
#if __GNUC__ >= 11 || __clang_major__ >= 14 /* older compilers do not know its instruction */
#define HAS_AVX2_VNNI 1
extern const Kernels avx2_vnni_kernels;
#endif
#endif
