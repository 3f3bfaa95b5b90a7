/* Recurrent state, and the jobs of the kernels that advance it token by token.
 *
 * A layer's state is one row of float32 values for each slot. A step reads a sequence's state from
 * one slot and stores it in others, so rows that are dropped from a paused step can run again. */
#pragma once

#include "../rows.h"

/* A batch's sequences and their slots, as in ForwardBatch. */
typedef struct {
    const int32_t *starts, *counts, *read_slots; /* (sequences,) */
    const int32_t *write_slots;                  /* (rows,) */
} SlotTable;

/* One sequence's part of a batch. */
typedef struct {
    int first, end;             /* its rows */
    int read_slot;              /* -1 at position 0, where the state is zeros */
    const int32_t *write_slots; /* by row of the batch: where the state after it goes, or -1 */
} SequenceRows;

static inline SequenceRows rows_of(SlotTable table, int sequence) {
    int first = 0;
    for (int s = 0; s < sequence; s++) first += table.counts[s];
    int read_slot = table.starts[sequence] ? table.read_slots[sequence] : -1;
    return (SequenceRows){first, first + table.counts[sequence], read_slot, table.write_slots};
}

enum { MAX_TAPS = 16 };

/* A causal convolution of each channel alone. The last tap is for the newest token, and each other
 * tap is for the token `dilation` before the next tap's. */
typedef struct {
    int channels; /* a multiple of STRIP */
    int taps, dilation;
    const float *weights; /* (taps, channels) */
    const float *zeros;   /* (channels,) the input before position 0 */
    Rows history;         /* (slots, history_length, channels) the latest inputs, oldest first */
} Convolution;

static inline int history_length(const Convolution *conv) {
    return (conv->taps - 1) * conv->dilation;
}

enum { CHANNELS_PER_ITEM = 128 };

/* out = output_gate * silu(conv(input_gate * x)). A gate without data is left out. An item is
 * CHANNELS_PER_ITEM channels of one sequence. */
typedef struct {
    const Convolution *conv;
    Rows out, x; /* must not overlap. An input gate overwrites `x` */
    Rows input_gate, output_gate;
    bool has_silu;
    SlotTable slots;
} ConvolutionJob;

typedef struct {
    int key_heads, value_heads, key_dim, value_dim;
    bool tiled_heads, sigmoid_gate;
    Convolution conv;                  /* of the queries, keys and values, side by side */
    const float *decay_rate, *dt_bias; /* (value_heads,) */
    Norm norm;
    /* (slots, value_heads, strips, key_dim, a strip's columns). Each build of the kernels chooses
     * how many of a matrix's `value_dim` columns make a strip. */
    Rows matrices;
} DeltaRule;

/* The rows that pass over one strip of a matrix while it stays in the L1 cache. */
enum { DELTA_TILE_ROWS = 32 };

/* The gated delta rule, in two phases. `delta_rule` convolves `qkv`, advances the state and writes
 * `mixed`. Its item is one of `parts` equal ranges of the columns of one sequence's value head.
 * `gated_norm` then makes `out` from `mixed` and `gate`, a row to an item. */
typedef struct {
    const DeltaRule *rule;
    Rows out, mixed, qkv, gate, beta, alpha;
    Rows tiles; /* scratch: (threads * DELTA_TILE_ROWS, 2 * key_dim + value_dim) */
    SlotTable slots;
    int rows;
    int parts; /* 1, or so many that each has whole panels */
} DeltaRuleJob;
