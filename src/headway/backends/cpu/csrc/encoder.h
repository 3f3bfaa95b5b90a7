/* An encoder's forward pass, as phases of kernels. encoder_type.c checks its arguments. */
#pragma once

#include "phases.h"

typedef struct {
    int width, intermediate; /* multiples of PANEL */
    int heads, max_rows, threads;
    float norm_eps;
    Activation activation;
    bool all_bf16; /* of the matrices */
} EncoderShape;

typedef struct {
    Matrix weight;
    const float *bias; /* (outputs,) */
} Linear;

typedef struct {
    const float *gain, *bias; /* (width,) */
} Affine;

/* The block that checkpoints/encoder/architecture.py describes. */
typedef struct {
    Affine attention_norm, mlp_norm;
    Linear qkv, o, up, down;
} EncoderLayer;

/* Holds nothing from one layer to the next, so any number of batches can be paused. */
typedef struct {
    Rows normed;     /* (max_rows, width) a copy of the hidden rows, used only if it is narrow */
    Rows qkv;        /* (max_rows, 3 * width) */
    Rows attended;   /* (max_rows, width) */
    Rows activated;  /* (max_rows, intermediate) */
    Rows converted;  /* the input of one product */
    Rows scores;     /* (threads * MAX_TILE_ROWS, max_rows) */
    half *cache;     /* room for a page for each row, since each sequence starts a new one */
    int32_t *pages;  /* (max_rows,) 0, 1, 2 and so on */
    Place *places;   /* (max_rows,) where each row's key and value go */
    Place *horizons; /* (max_rows,) the last place that each row sees: its sequence's last */
    int32_t *ones;   /* (max_rows,) */
    QueryTile *tiles;
} EncoderScratch;

typedef struct {
    EncoderShape shape;
    const Kernels *kernels;
    Pool *pool;
    EncoderScratch scratch;
    EncoderLayer *layers;
    int num_layers;
    Affine final_norm;
} Encoder;

/* Whole sequences, one after another with no padding. */
typedef struct {
    Rows hidden;            /* (rows, width) */
    const int32_t *lengths; /* (sequences,) */
    int rows, sequences;
    bool first_only; /* whether only each sequence's first row will be read */
    Pause pause;
} EncoderBatch;

/* Starts the threads and allocates scratch for `shape`. Returns false if it cannot. */
bool encoder_open(Encoder *encoder);
void encoder_close(Encoder *encoder);

/* Runs the layers from `first` up to `end`, and returns the first that has not run. The model's
 * last layer keeps only the rows that will be read, at the start of `hidden`, and normalises them.
 */
int encoder_run(const Encoder *encoder, const EncoderBatch *batch, int first, int end);
