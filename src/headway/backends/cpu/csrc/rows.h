/* Rows of activations, and the sizes that all kernels share. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    STRIP = 16,        /* output columns stored side by side; also the tokens in a KV page */
    PANEL = 2 * STRIP, /* the output columns of one item of a matmul */
    MAX_TILE_ROWS = 8,
};

typedef uint16_t half;
typedef enum { SILU, GELU_TANH, GELU, CLAMPED_SWIGLU } Activation;

static inline int min(int a, int b) { return a < b ? a : b; }
static inline int max(int a, int b) { return a > b ? a : b; }
static inline int ceil_div(int a, int b) { return (a + b - 1) / b; }
static inline int round_up(int a, int b) { return ceil_div(a, b) * b; }

/* Rows of activations. A narrow row holds 16-bit values in the first half of its floats. */
typedef struct {
    float *data;
    size_t stride; /* in floats */
    bool narrow;
    size_t slice_stride; /* in floats, of the int16 rows that matrix.h defines */
} Rows;

static inline float *row_at(Rows rows, int row) { return rows.data + (size_t)row * rows.stride; }

static inline Rows rows_from(Rows rows, int first) {
    return (Rows){row_at(rows, first), rows.stride, rows.narrow, rows.slice_stride};
}

/* The part of float rows from `column` on. */
static inline Rows columns_from(Rows rows, int column) {
    return (Rows){rows.data + column, rows.stride, false};
}

typedef struct {
    int sequence, position;
    int last_position; /* of its sequence's rows in this batch */
} RowInfo;

typedef struct {
    enum { NO_NORM, RMS_NORM, LAYER_NORM } kind;
    const float *gain;
    const float *bias; /* of a layer norm */
    float eps;
} Norm;

/* out = norm(x), or with `add`, out += norm(x) * scale. An item is one row. */
typedef struct {
    Norm norm;
    Rows out, x; /* may be the same */
    Rows copy;   /* gets the result too, if it is narrow */
    bool add;
    float scale;
    int rows;
    int size, width; /* columns from `size` up to `width` are zero; a layer norm has none */
} NormJob;

/* Changes the first `width` columns of `x`, a multiple of STRIP, in place. An item is one row. */
typedef struct {
    enum {
        SUM,         /* x + y */
        MULTIPLY,    /* x * y */
        SCALE,       /* x * factor */
        SCALED_SILU, /* silu(x * factor) */
        SOFT_CAP,    /* factor * tanh(x / factor) */
    } operation;
    Rows x;
    int rows, width;
    float factor;
    Rows y;
} ElementwiseJob;
