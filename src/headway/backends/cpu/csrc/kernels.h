/* The kernels, as jobs that a thread pool runs item by item, and the data layouts that they share.
 *
 * The kernels are batch-invariant: every sum runs in one order whatever the number of rows, the
 * tiling or the threads. Sums are float32. The AVX-512 BF16 build also rounds the inputs of a
 * matmul with bfloat16 weights to bfloat16. With int16 weights the inputs are int16 too, and the
 * sums are exact. With quantised weights the inputs are blocks of 8-bit values.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "pool.h"

enum {
    STRIP = 16,        /* output columns stored side by side; also the tokens in a KV page */
    PANEL = 2 * STRIP, /* the output columns of one item of a matmul */
    GROUP = 8,         /* inputs in one iteration of the inner loop: four pairs */
    PLANES = PANEL / STRIP * GROUP / 2,
    BLOCK = 32,       /* inputs that share a scale */
    SUPERBLOCK = 256, /* inputs that share a scale, if each block has subscales */
    BLOCK_ROWS = 32,  /* rows whose blocks are stored side by side */
    MAX_HEAD_DIM = 256,
    MAX_TILE_ROWS = 8,
    ROWS_PER_ITEM = 4, /* in the kernels that go row by row */
};

typedef uint16_t half;
typedef enum { BF16, F16, F32, I16, QUANTISED } Type;
typedef enum { SILU, GELU_TANH, GELU } Activation;

static inline int min(int a, int b) { return a < b ? a : b; }
static inline int max(int a, int b) { return a > b ? a : b; }
static inline int ceil_div(int a, int b) { return (a + b - 1) / b; }
static inline int round_up(int a, int b) { return ceil_div(a, b) * b; }
static inline size_t type_size(Type type) { return type == F32 ? 4 : 2; }

/* Weights as (strip of the panel, pair of the group, panel, group, 2, STRIP). In bfloat16 and int16
 * the last two axes are swapped, so that a column's pair of inputs is one 32-bit word.
 *
 * The first two axes make PLANES planes, which a thread reads side by side as long sequential runs.
 * A core's prefetchers go only so far ahead on each run, so several runs use more bandwidth.
 *
 * Quantised weights are what checkpoints/quantised.py describes, with a plane for each bit: they
 * are (bits, panel, block, PANEL) words, each of whose bytes is for one of a quad of inputs. With 8
 * bits, plane q is quad q. With fewer, plane q has the low nibbles of quads q and q + 4, and the
 * planes from 4 on have the high bits of each quad in turn, from the low end of the byte. */
typedef struct {
    const char *data;
    Type type;
    int outputs; /* a multiple of PANEL */
    int inputs;  /* a multiple of GROUP; if quantised, of BLOCK; with subscales, of SUPERBLOCK */
    const float *i16_scales; /* (outputs,) the scale of each output's weights, in int16 */
    int bits;                /* 4, 5, 6 or 8, if quantised */
    bool has_offsets;
    const half *scales;      /* (panel, block or super-block, 1 + has_offsets, PANEL) */
    const int8_t *subscales; /* (panel, block, 2, PANEL), or NULL */
} Matrix;

typedef struct {
    Matrix weight;
    const float *bias; /* (weight.outputs,), or NULL */
} Linear;

/* Rows of activations. A narrow row holds 16-bit values in the first half of its floats. */
typedef struct {
    float *data;
    size_t stride; /* in floats */
    bool narrow;
} Rows;

static inline float *row_at(Rows rows, int row) { return rows.data + (size_t)row * rows.stride; }

/* An int16 row is narrow, and its last float holds its scale.
 *
 * Each row, and each output's int16 weights, are scaled to the Euclidean length I16_LENGTH, not by
 * their largest value. So by the Cauchy-Schwarz inequality no sum of their products can leave 32
 * bits, and a typical value still has as many digits as in float16. */
enum { I16_LENGTH = INT16_MAX };

static inline float *scale_at(Rows rows, int row) { return row_at(rows, row + 1) - 1; }

/* One layer's keys and values: (kv_heads, pages, 2, head_dim * STRIP) in float16. A page's keys
 * are (head_dim, token) and its values (head_dim / STRIP, token, STRIP): both are strips. */
typedef struct {
    half *data;
    int pages, head_dim;
} KVCache;

static inline half *keys_at(KVCache cache, int head, int page) {
    return cache.data + ((size_t)head * cache.pages + page) * 2 * cache.head_dim * STRIP;
}

static inline half *values_at(KVCache cache, int head, int page) {
    return keys_at(cache, head, page) + cache.head_dim * STRIP;
}

/* Each sequence's KV pages, indexed by position / STRIP. */
typedef struct {
    const int32_t *data; /* (sequences, width) */
    int width;
} PageTable;

static inline const int32_t *pages_of(PageTable table, int sequence) {
    return table.data + (size_t)sequence * (size_t)table.width;
}

/* The first position that a query at `position` attends to. A window of 0 is no window. */
static inline int first_visible(int position, int window) {
    return window ? max(0, position - window + 1) : 0;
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
    } epilogue;
    float scale;
    Activation activation;
    int rows, block_rows;
} Matmul;

/* out = norm(x), or with `add`, out += norm(x) * scale. An item is ROWS_PER_ITEM rows. */
typedef struct {
    Norm norm;
    Rows out, x; /* may be the same */
    Rows copy;   /* gets the result too, if it is narrow */
    bool add;
    float scale;
    int rows;
    int size, width; /* columns from `size` up to `width` are zero; a layer norm has none */
} NormJob;

/* out = x, in the form that a matmul with `w` takes. An item is ROWS_PER_ITEM rows. */
typedef struct {
    Rows out, x;
    const Matrix *w;
    int rows;
} ConvertJob;

typedef struct {
    int heads, kv_heads, head_dim;
    Linear qkv[3]; /* one for all three, or one each if their types differ */
    Linear out;
    Norm q_norm, k_norm;      /* RMS norms of each head, or none */
    const float *frequencies; /* (head_dim / 2,) for RoPE, or NULL */
    float scale;
    bool causal;   /* if not, a row attends up to its sequence's last */
    int window;    /* 0 for none */
    KVCache cache; /* indexed by a batch's `window_pages` if there is a window, else its `pages` */
} Attention;

/* Queries that read one KV head together. Query q is head q % group of row q / group, where a group
 * is heads / kv_heads. */
typedef struct {
    int first, count;
} QueryTile;

/* Paged attention, in two phases. `rope_and_cache` normalises and rotates queries and keys in place
 * and caches keys and values, ROWS_PER_ITEM rows to an item. An item of `attend` is one tile under
 * one KV head. */
typedef struct {
    const Attention *block;
    Rows out, qkv;
    Rows rotations; /* (rows, head_dim): the cosines, then the sines, if there is a RoPE */
    Rows scores;    /* scratch: (threads * MAX_TILE_ROWS, the longest context + PANEL) */
    const RowInfo *row_info;
    PageTable pages;
    const QueryTile *tiles;
    int rows, num_tiles;
} AttentionJob;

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
    bool narrows;  /* whether matmuls with bfloat16 weights take narrow rows */
    bool dots_i16; /* whether matmuls can take int16 weights */
    Work *convert, *matmul, *norm, *rope_and_cache, *attend, *sample;
} Kernels;

extern const Kernels portable_kernels;
#if defined(__x86_64__)
extern const Kernels avx2_kernels, avx512_kernels, avx512_vnni_kernels, avx512_bf16_kernels;
#endif
