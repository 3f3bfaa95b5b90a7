/* A decoder's forward pass, as phases of kernels. decoder_type.c checks its arguments. */
#pragma once

#include "phases.h"

typedef struct {
    int hidden_size;
    int width;        /* hidden_size, padded with zeros to a multiple of PANEL */
    int intermediate; /* padded to a multiple of STRIP */
    int heads, kv_heads, head_dim;
    int pages, max_rows, max_context, threads;
    float norm_eps, attention_scale;
    Activation activation;
    bool all_bf16; /* of the matrices */
} Shape;

static inline int qkv_columns(const Shape *shape) {
    return (shape->heads + 2 * shape->kv_heads) * shape->head_dim;
}

/* The block that checkpoints/architecture.py describes. Parts that it may lack are NULL. */
typedef struct {
    Matrix qkv[3]; /* one for all, or one each if their types differ */
    Matrix o, gate_up, down;
    const float *attention_norm, *mlp_norm, *post_attention_norm, *post_mlp_norm; /* (width,) */
    const float *qkv_bias;        /* (qkv_columns,) */
    const float *q_norm, *k_norm; /* (head_dim,) */
    const float *frequencies;     /* (head_dim / 2,) */
    int window;
    Cache cache;
} Layer;

/* Holds nothing from one call to the next, so any number of steps can be paused. */
typedef struct {
    Rows normed;   /* (max_rows, width) */
    Rows qkv;      /* (max_rows, qkv_columns) */
    Rows attended; /* (max_rows, heads * head_dim) */
    Rows gated;    /* (max_rows, intermediate) */
    Rows branch; /* (max_rows, width) a block's output, where it is normalised before it is added */
    Rows converted; /* the input of one product */
    Rows rotations; /* (max_rows, head_dim) */
    Rows scores;    /* (threads * MAX_TILE_ROWS, max_context) */
    Place *places;  /* (max_rows,) */
    QueryTile *tiles;
} Scratch;

typedef struct {
    Shape shape;
    const Kernels *kernels;
    Pool *pool;
    Scratch scratch;
    Layer *layers;
    int num_layers;
    const float *final_norm; /* (width,), or NULL with no head: later layers are elsewhere */
    Matrix head;
} Decoder;

/* The rows of one step, grouped by sequence. */
typedef struct {
    Rows hidden;                    /* (rows, width) */
    const int32_t *starts, *counts; /* (sequences,) */
    const int32_t *reads;           /* (sequences,) how many of each one's last rows will be read */
    const int32_t *pages;           /* (sequences, table_width) */
    int sequences, table_width;
    Pause pause;
} Step;

/* Starts the threads and allocates scratch for `shape`. Returns false if it cannot. */
bool decoder_open(Decoder *decoder);
void decoder_close(Decoder *decoder);

/* Runs the layers from `first` up to `end`, and returns the first that has not run.
 * The model's last layer keeps only the rows that will be read, at the start of `hidden`. */
int decoder_run(const Decoder *decoder, const Step *step, int first, int end);

void decoder_logits(const Decoder *decoder, Rows logits, Rows hidden, int rows);
void decoder_sample(const Decoder *decoder, const Sample *sample, int rows);
