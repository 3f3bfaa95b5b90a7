/* The kernels, as jobs that a pool runs item by item, and the data layouts that they share.
 *
 * Every sum runs in one order whatever the number of rows, the tiling or the threads, so a row's
 * result depends on that row alone. Sums are float32. The AVX-512 BF16 build also rounds the
 * inputs of a product with bfloat16 weights to bfloat16. A product with int16 weights
 * takes int16 rows, and its sums are exact. One with quantised weights takes 8-bit blocks.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "pool.h"

enum {
    STRIP = 16,        /* output columns stored side by side; also the tokens in a KV page */
    PANEL = 2 * STRIP, /* the output columns of one item of a product */
    GROUP = 8,         /* inputs in one turn of the inner loop: four pairs */
    PLANES = PANEL / STRIP * GROUP / 2,
    BLOCK = 32,      /* inputs that share a scale */
    SPAN = 256,      /* inputs that share one where each block has a step of it */
    BLOCK_ROWS = 32, /* rows whose blocks are stored side by side */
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
static inline size_t type_size(Type type) { return type == F32 ? 4 : 2; }

/* Weights as (strip of the panel, pair of the group, panel, group, 2, STRIP). In bfloat16 and int16
 * the last two axes are swapped, so that a column's pair of inputs is one 32-bit word.
 *
 * The first two axes make PLANES planes, which a thread reads side by side as long sequential runs.
 * A core's prefetchers go only so far ahead on each run, so several draw more of the bandwidth.
 *
 * Quantised weights are what checkpoints/quantised.py describes, with a plane for each bit: they
 * are (bits, panel, block, PANEL) words, each of whose bytes is for one of a quad of inputs. With 8
 * bits, plane q is quad q. With fewer, plane q has the low nibbles of quads q and q + 4, and the
 * planes from 4 on have the high bits of each quad in turn, from the low end of the byte. */
typedef struct {
    const char *data;
    Type type;
    int outputs;        /* a multiple of PANEL */
    int inputs;         /* a multiple of GROUP, and if quantised of BLOCK, or with steps of SPAN */
    const float *units; /* (outputs,) in int16, what 1 stands for in each output's weights */
    int bits;           /* 4, 5, 6 or 8, if quantised */
    bool has_offsets;
    const half *scales;  /* (panel, block or span, 1 + has_offsets, PANEL) */
    const int8_t *steps; /* (panel, block, 2, PANEL), or NULL */
} Matrix;

/* Rows of activations. A narrow row holds 16-bit values in its first half. */
typedef struct {
    float *data;
    size_t stride; /* in floats */
    bool narrow;
} Rows;

static inline float *row_at(Rows rows, int row) { return rows.data + (size_t)row * rows.stride; }

/* An int16 row is a narrow one. Its last float is what 1 stands for.
 *
 * Both it and each output's int16 weights are scaled to the Euclidean length I16_LENGTH, not by
 * their largest value. So by the Cauchy-Schwarz inequality no sum of their products can leave 32
 * bits, and a typical value still has as many digits as in float16. */
enum { I16_LENGTH = INT16_MAX };

static inline float *unit_at(Rows rows, int row) { return row_at(rows, row + 1) - 1; }

/* One layer's keys and values: (kv_heads, pages, 2, head_dim * STRIP) in float16. A page's keys
 * are (head_dim, token) and its values (head_dim / STRIP, token, STRIP): both are strips. */
typedef struct {
    half *data;
    int pages, head_dim;
} Cache;

static inline half *keys_at(Cache cache, int head, int page) {
    return cache.data + ((size_t)head * cache.pages + page) * 2 * cache.head_dim * STRIP;
}

static inline half *values_at(Cache cache, int head, int page) {
    return keys_at(cache, head, page) + cache.head_dim * STRIP;
}

/* Where a row belongs. */
typedef struct {
    const int32_t *pages; /* its sequence's */
    int position;
} Place;

/* With y = x W' + bias: out = y, out += y, or out = activation(y). Or out = activation(g) * u,
 * where each panel of y is a strip of g and a strip of u. An item is one panel of one block of
 * rows. */
typedef struct {
    Rows out, x;
    const Matrix *w;
    enum { STORE, ADD, ACTIVATE, GATE } finish;
    Activation activation;
    const float *bias; /* (outputs,), or NULL */
    int rows, block_rows;
} Product;

/* out = rms_norm(x) * gain, or out += that. An item is ROWS_PER_ITEM rows. */
typedef struct {
    Rows out, x;
    const float *gain; /* (width,) */
    bool add;
    int rows;
    int size, width; /* columns from `size` up to `width` are zero */
    float eps;
} Norm;

/* x = layer_norm(x) * gain + bias, and the same into `copy` if that is narrow. An item is
 * ROWS_PER_ITEM rows. */
typedef struct {
    Rows x, copy;
    const float *gain, *bias; /* (width,) */
    int rows, width;
    float eps;
} LayerNorm;

/* out = x, in the form that a product with `w` takes. An item is ROWS_PER_ITEM rows. */
typedef struct {
    Rows out, x;
    const Matrix *w;
    int rows;
} Conversion;

/* Adds the bias, normalises and rotates queries and keys in place, then caches keys and values.
 * An item is ROWS_PER_ITEM rows. */
typedef struct {
    Rows qkv;
    Rows rotations; /* (rows, head_dim): the cosines, then the sines. No data for no rotation. */
    const Place *places;
    Cache cache;
    const float *bias, *q_gain, *k_gain; /* each may be NULL */
    int rows, heads, kv_heads;
    float eps;
} Rotation;

/* Queries that read one KV head together. Query q is head q % group of row q / group. */
typedef struct {
    int first, count;
} QueryTile;

/* Attention over the cache, up to the position of each row's place. An item is one tile under one
 * KV head. */
typedef struct {
    Rows out, qkv;
    Rows scores; /* scratch: (threads * MAX_TILE_ROWS, the longest context + PANEL) */
    const Place *places;
    const QueryTile *tiles;
    Cache cache;
    int num_tiles;
    int group;  /* query heads for each KV head */
    int window; /* 0 for none */
    float scale;
} Attention;

typedef struct {
    float temperature, top_k, top_p, min_p, uniform;
} Draw;

/* Draws a token from each row, or -1 if it holds NaN or infinity. An item is one row, which it
 * overwrites. */
typedef struct {
    int32_t *tokens;
    Rows logits;
    const Draw *draws;
    const uint32_t *masks; /* (rows, width / 32) a bit for each id that may be drawn, or NULL */
    int width;             /* a multiple of PANEL; ids that may not be drawn hold minus infinity */
} Sample;

/* One build of the kernels. */
typedef struct {
    const char *name;
    bool (*supported)(void);
    int tile_rows;
    bool narrows;  /* whether products with bfloat16 weights take narrow rows */
    bool dots_i16; /* whether it has a product with int16 weights */
    Work *convert, *product, *norm, *layer_norm, *rotate, *attend, *sample;
} Kernels;

extern const Kernels portable_kernels;
#if defined(__x86_64__)
extern const Kernels avx2_kernels, avx512_kernels, avx512_vnni_kernels, avx512_bf16_kernels;
#endif
