/* The forward pass of every model, decoder or encoder. Its structs mirror models/spec.py. */
#pragma once

#include "arrays.h"
#include "kernels.h"

enum { MAX_CONTEXT = 1 << 30 };

typedef struct Block Block;

/* A residual branch: hidden = after_sum(hidden + scale * after(block(before(hidden)))). */
typedef struct {
    Block *block;
    Norm before, after, after_sum;
    float scale;
} Branch;

enum { MAX_BRANCHES = 4 };

typedef struct {
    Branch branches[MAX_BRANCHES]; /* the mixer and the feed-forward, and any others, in order */
    int count;
    float output_scale;
} Layer;

/* What the layers that use one page table need of it. */
typedef struct {
    int pages;  /* in the smallest of their caches, or 0 if no layer uses the table */
    int window; /* the widest of their windows */
} PagePool;

/* Beside the blocks' own scratch. None of it holds anything from one call to the next, so any
 * number of batches can be paused. */
typedef struct {
    void *memory;
    size_t size;       /* in bytes, with the blocks' own */
    Rows normed;       /* (max_rows, width) a block's input */
    Rows output;       /* (max_rows, width) a block's output, if a norm precedes the sum */
    Rows converted;    /* a matmul's input, in the form that its weights need */
    Rows rotations;    /* (max_rows, widest_rotation) */
    RowInfo *row_info; /* (max_rows,) */
} Scratch;

typedef struct {
    int hidden_size;
    int width;    /* hidden_size, padded with zeros to a multiple of PANEL */
    int streams;  /* how many residual streams of that width a row has */
    int columns;  /* of a row of activations: its streams, and then its per-layer vectors */
    Linear input; /* in a draft head: makes the stream from the row's other columns */
    Norm embedding_norm;
    Block *per_layer_embedding; /* or NULL */
    Layer *layers;
    int num_layers;
    int last_stateful_layer; /* the layers after it need only the rows that will be read */
    Norm final_norm;
    Block *final_mix; /* takes the final norm's place if there are several streams */
    Linear head;      /* has no data in an encoder, or in a stage before the last */
    float logit_scale;
    float softcap; /* or 0 */

    int max_rows, max_context, threads;
    const Kernels *kernels;
    Pool *pool;
    bool owns_pool;
    Scratch scratch;

    /* What the blocks report as they are read. */
    Buffers buffers; /* the weights, the caches and the blocks themselves */
    bool all_bf16;   /* every matrix is bfloat16, so activations can be stored narrow */
    int widest_input, widest_rotation;
    PagePool full, sliding;
    int state_slots; /* in the smallest of the recurrent layers' states, or 0 if there is none */
} Transformer;

/* The rows of one forward pass, grouped by sequence. */
typedef struct {
    Rows hidden;                    /* (rows, columns) the activations */
    const int32_t *starts, *counts; /* (sequences,) each one's first position, and its rows */
    int rows, sequences;
    PageTable pages, window_pages;
    const int32_t *read_slots, *write_slots; /* (sequences,) and (rows,), as in ForwardBatch */
    const int32_t *output_rows; /* (outputs,) ascending: the rows that will be read. NULL for all */
    int outputs;
    const int32_t *pause_word; /* the pass stops between layers while this is below `pause_below` */
    int pause_below;
} Batch;

/* Reads the dict that model.py makes, allocates the scratch, and starts the threads unless the
 * model has been given another's `pool`. Returns false if it has raised. */
bool transformer_open(Transformer *model, PyObject *fields);
void transformer_close(Transformer *model);

/* Runs the layers from `first` up to `end`, and returns the first that has not run. Once the
 * model's last layer has run, `hidden` starts with the batch's output rows. */
int transformer_run(const Transformer *model, const Batch *batch, int first, int end);

/* Writes the first `outputs` columns of `logits`, which are whole panels. */
void transformer_logits(const Transformer *model, Rows logits, Rows hidden, int rows, int outputs);
void transformer_sample(const Transformer *model, const SampleJob *job, int rows);
