/* Packed weights, and the jobs that multiply rows by them. */
#pragma once

#include "encodings.h"

enum {
    GROUP = 8, /* inputs in one iteration of the inner loop: four pairs */
    PLANES = PANEL / STRIP * GROUP / 2,
    ROWS_PER_DECODE = 64, /* the most for which quantised weights are decoded once */
    WINOGRAD_ROWS_PER_DECODE = 2 * ROWS_PER_DECODE,
};

typedef enum { BF16, F16, F32, I16, QUANTISED } Type;

static inline size_t type_size(Type type) { return type == F32 ? 4 : 2; }

/* Weights as (strip of the panel, pair of the group, panel, group, 2, STRIP). In bfloat16 and int16
 * the last two axes are swapped, so that a column's pair of inputs is one 32-bit word.
 *
 * The first two axes make PLANES planes, which a thread reads side by side as long sequential runs.
 * A core's prefetchers go only so far ahead on each run, so several runs use more bandwidth.
 *
 * Quantised weights are the file's blocks as (strip of the panel, panel, block, field, STRIP),
 * which makes two planes. checkpoints/quantised.py lists each type's fields, of one, two or four
 * bytes. In the K types, packing.py also moves the bits of each 32 weights into words of their own.
 */
typedef struct {
    const char *data;
    Type type;
    int outputs;               /* a multiple of PANEL */
    int inputs;                /* a multiple of GROUP, or of the weights in a stored block */
    const float *i16_scales;   /* (outputs,) the scale of each output's weights, in int16 */
    const uint32_t *i16_terms; /* (panel, slice, PANEL), if RoundJob made the weights */
    Encoding encoding;         /* if quantised */
    /* If the encoding has one: grid_size words, each with four ranks below 8 in its bytes. Then the
     * same entries folded to 16 bits, as `word | word >> 12`. */
    const uint32_t *grid;
} Matrix;

static inline size_t strip_bytes(const Matrix *w) {
    return (size_t)(w->inputs / ENCODINGS[w->encoding].weights) * ENCODINGS[w->encoding].bytes *
           STRIP;
}

typedef struct {
    Matrix weight;
    const float *bias; /* (weight.outputs,), or NULL */
} Linear;

/* A decoder's int16 products are summed by slices. A slice of a row, or of an output's weights,
 * is limited in Euclidean length. So by the Cauchy-Schwarz inequality its sum fits in 32 bits,
 * and a typical value still has as many digits as in float16, however wide the matrix is. */
enum {
    SLICE = 256, /* inputs */
    I16_INPUTS_LENGTH = 53600,
    I16_WEIGHTS_LENGTH = 40000, /* the lesser, since bfloat16 weights have few digits */
    I16_LENGTH = INT16_MAX,     /* of an encoder's whole rows, and in attention */
};
_Static_assert((I16_INPUTS_LENGTH + 8LL) * (I16_WEIGHTS_LENGTH + 8) < INT32_MAX,
               "rounding adds up to 8 to the length of a slice");

/* Int16 rows lie as (slice, row, input), so that a slice of a block of rows is one run of memory.
 * Each slice of a row ends with a cache line that holds its term and its scale. */
enum {
    SLICE_STRIDE = SLICE / 2 + STRIP, /* floats from one row to the next */
    SLICE_TERM = SLICE_STRIDE - 2,
    SLICE_SCALE = SLICE_STRIDE - 1,
    I16_BLOCK_ROWS = 128, /* that pass a slice of weights together */
};

/* Rounds packed bfloat16 weights to int16 in place. An item is one panel.
 *
 * The scales are powers of two, so only the smallest weights change. The others' 8 digits fit. */
typedef struct {
    char *data;
    float *scales;   /* (outputs,) */
    uint32_t *terms; /* (panel, slice, PANEL) negated, for body/winograd.h */
    int panels, inputs;
} RoundJob;

/* y = x W' + bias, and then the epilogue. An item is one panel of one block of rows. */
typedef struct {
    Rows out, x;
    const Matrix *w;
    const float *bias; /* (outputs,), or NULL */
    enum {
        STORE,    /* out = y * scale */
        ADD,      /* out += y * scale */
        ACTIVATE, /* out = activation(y) */
        GATE,     /* out = activation(g) * u, where each panel of y is a strip of g and one of u */
        JOIN,     /* out = activation(out) * y, for a gate and an up that are separate matrices */
    } epilogue;
    float scale;
    Activation activation;
    float alpha, limit; /* of CLAMPED_SWIGLU, which replaces the whole product in GATE and JOIN */
    int rows, block_rows;
    const int32_t *x_rows; /* (rows,) the rows of the converted x to take, or NULL for the first */
} Matmul;

static inline int x_row(const Matmul *job, int row) { return job->x_rows ? job->x_rows[row] : row; }

/* out = x, in the form that a matmul with `w` takes. An item is one row. */
typedef struct {
    Rows out, x;
    const Matrix *w;
} ConvertJob;
