/* What a block, such as attention or a feed-forward network, gives to the layer loop and gets from
 * it. Each kind has a file in blocks/, which mirrors its class in models/blocks/. */
#pragma once

#include "transformer.h"

/* The state of one call of transformer_run. */
typedef struct {
    const Transformer *model;
    const Batch *batch;
    int rows;        /* fewer than the batch's once those that nobody reads have been dropped */
    bool drops_rows; /* true in the last layer that needs all the rows */
    Rows input;      /* the residual stream, or the narrow copy that its last norm made */
    const float *frequencies; /* the array that `scratch.rotations` was computed from */
} Pass;

/* Where a block's result y goes: rows = y * scale, or rows += y * scale. */
typedef struct {
    Rows rows;
    bool adds;
    float scale;
} Output;

/* Hands out scratch memory. Parts that are never in use at once, such as two blocks', share the
 * same bytes: each is taken from its own copy of the arena, and `cover` then joins the copies. */
typedef struct {
    char *base; /* NULL while the size is being measured */
    size_t used;
    int max_rows, max_context, threads;
    bool narrow; /* whether rows that only matmuls read may be narrow */
} Arena;

void *take_bytes(Arena *arena, size_t size);
Rows take_rows(Arena *arena, int rows, int columns, bool narrow);

/* Makes `arena` end no earlier than its `copy`. */
static inline void cover(Arena *arena, Arena copy) {
    if (copy.used > arena->used) arena->used = copy.used;
}

/* The first member of every block's struct. */
struct Block {
    /* Takes the block's scratch. It is called twice, and the first call only measures. */
    void (*take_scratch)(Block *block, Arena *arena);
    /* `x` is the residual stream, after the branch's first norm if it has one. */
    void (*run)(const Block *block, Pass *pass, Rows x, Output output);
};

/* ---- Reading the dicts that Python packs. As in arrays.h, a mismatch raises. Every shape is
 * checked here, so the kernels check none. ---- */

/* A reader returns NULL only if it has raised. */
typedef Block *BlockReader(Transformer *model, PyObject *fields);
BlockReader read_delta_rule, read_short_conv;
BlockReader read_attention, read_latent_attention;
BlockReader read_dense, read_experts, read_dense_and_experts;
BlockReader read_per_layer_embedding, read_per_layer_input;
BlockReader read_ngrams;

/* With a `branch`, the mix is a hyper-connection around it. */
Block *read_stream_mix(Transformer *model, PyObject *fields, Block *branch);

/* Zeros that live as long as the model. Raises and returns NULL if there is no memory. */
void *allocate(Transformer *model, size_t size);

/* These read `block[name]`. An OPTIONAL entry may be None, and so may that of `read_norm`. */
typedef enum { REQUIRED, OPTIONAL } Presence;
const float *read_vector(Transformer *model, PyObject *block, const char *name, int size,
                         Presence presence);
Norm read_norm(Transformer *model, PyObject *block, const char *name, int width);
Norm read_rms_norm(Transformer *model, PyObject *block, const char *name, int width,
                   Presence presence);
Linear read_linear(Transformer *model, PyObject *block, const char *name, int outputs, int inputs);

/* Reads a linear layer from its own dict. `name` is for errors, and `outputs` may be ANY. */
Linear linear_from(Transformer *model, PyObject *fields, const char *name, int outputs, int inputs);

enum { MAX_PARTS = 4 };

/* Matrices that take the same input. Their outputs lie side by side, padded to whole panels. */
typedef struct {
    Linear parts[MAX_PARTS];
    int columns[MAX_PARTS]; /* where each part's outputs start */
    int count, width;
} Projection;

Projection read_projection(Transformer *model, PyObject *block, const char *name, int count,
                           const int outputs[], int inputs);

static inline Rows part_of(const Projection *projection, Rows out, int part) {
    return columns_from(out, projection->columns[part]);
}

/* ---- Steps that blocks are made of. Each returns when its work is done. ---- */

/* Runs a kernel whose item is one row, and too little work to be worth claiming alone. */
void run_by_rows(const Transformer *model, Work *kernel, const void *job, int rows);

/* A job without a `size` norms whole rows of the residual stream. */
void run_norm(const Transformer *model, NormJob job);

/* Runs an RMS norm on each of `groups` runs of columns, which lie side by side. */
typedef enum { SHARED_GAIN, GAIN_PER_GROUP } GroupGains;
void run_grouped_norm(const Transformer *model, NormJob job, int groups, GroupGains gains);

void run_elementwise(const Transformer *model, ElementwiseJob job);

Rows take_converted(Arena *arena, int rows, int inputs);

/* Returns `x` in the form that a matmul with `w` takes: as it is, or converted into `out`,
 * which is from `take_converted`. */
Rows convert_input(const Transformer *model, const Matrix *w, Rows out, Rows x, int rows);
/* Whether a matmul with `b` can take rows that were converted for `a`. */
bool takes_same_input(const Transformer *model, const Matrix *a, const Matrix *b);

/* out = linear(x). A caller may change the epilogue before it runs the job. */
Matmul matmul_of(const Linear *linear, Rows out, Rows x, int rows);
void run_matmul(const Transformer *model, Matmul job);
void run_projection(const Pass *pass, const Projection *projection, Rows out, Rows x);

/* Runs a block's last matmul, with the residual sum fused into it. */
void run_output(const Pass *pass, const Linear *linear, Rows x, Output output);

/* Moves the first `columns` floats of the batch's output rows to the front of `rows`. */
void keep_output_rows(const Batch *batch, Rows rows, int columns);

/* If `pass->drops_rows`, moves the output rows to the front of the residual stream and of the first
 * `columns` floats of `mixed`. Every mixer calls this once all rows have updated its state. */
void drop_unread_rows(Pass *pass, Rows mixed, int columns);
