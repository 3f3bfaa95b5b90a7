/* The forward pass of every model, decoder or encoder. Its structs mirror the blocks in models/,
 * and module.c checks them before they get here. */
#pragma once

#include "kernels.h"

typedef struct {
    int size; /* of the intermediate rows, padded to a multiple of STRIP */
    Activation activation;
    bool gated; /* if so, each panel of `up` is a strip of the gate and a strip of the up matrix */
    Linear up, down;
} Dense;

/* A residual branch: hidden = after_sum(hidden + scale * after(block(before(hidden)))). */
typedef struct {
    Norm before, after, after_sum;
    float scale;
} Branch;

typedef struct {
    enum { ATTENTION } kind;
    union {
        Attention attention;
    };
    Branch branch;
} Mixer;

typedef struct {
    enum { DENSE } kind;
    union {
        Dense dense;
    };
    Branch branch;
} FeedForward;

typedef struct {
    Mixer mixer;
    FeedForward ffn;
} Layer;

/* Sized for the widest layer. It holds nothing from one call to the next, so any number of batches
 * can be paused. */
typedef struct {
    Rows normed;       /* (max_rows, width) a block's input */
    Rows qkv;          /* (max_rows, (heads + 2 * kv_heads) * head_dim) */
    Rows attended;     /* (max_rows, heads * head_dim) */
    Rows activated;    /* (max_rows, Dense.size) */
    Rows output;       /* (max_rows, width) a block's output, if a norm precedes the sum */
    Rows converted;    /* a matmul's input, in the form that its weights need */
    Rows rotations;    /* (max_rows, head_dim) */
    Rows scores;       /* (threads * MAX_TILE_ROWS, max_context) */
    RowInfo *row_info; /* (max_rows,) */
    QueryTile *tiles;
} Scratch;

typedef struct {
    int hidden_size;
    int width; /* hidden_size, padded with zeros to a multiple of PANEL */
    Norm embedding_norm;
    Layer *layers;
    int num_layers;
    Norm final_norm;
    Linear head; /* has no data in an encoder, or in a stage before the last */
    float logit_scale;

    int max_rows, max_context, threads;
    bool all_bf16; /* every matrix is bfloat16, so activations can be stored narrow */
    const Kernels *kernels;
    Pool *pool;
    Scratch scratch;
} Transformer;

/* The rows of one forward pass, grouped by sequence. */
typedef struct {
    Rows hidden;                    /* (rows, width) the residual stream */
    const int32_t *starts, *counts; /* (sequences,) each one's first position, and its rows */
    int rows, sequences;
    PageTable pages, window_pages;
    const int32_t *output_rows; /* (outputs,) ascending: the rows that will be read. NULL for all */
    int outputs;
    const int32_t *pause_word; /* the pass stops between layers while this is below `pause_below` */
    int pause_below;
} Batch;

/* Starts the threads and allocates the scratch. Returns false if the system refuses either. */
bool transformer_open(Transformer *model);
void transformer_close(Transformer *model);

/* Runs the layers from `first` up to `end`, and returns the first that has not run. The model's
 * last layer keeps only the batch's output rows, at the start of `hidden`. */
int transformer_run(const Transformer *model, const Batch *batch, int first, int end);

void transformer_logits(const Transformer *model, Rows logits, Rows hidden, int rows);
void transformer_sample(const Transformer *model, const SampleJob *job, int rows);
