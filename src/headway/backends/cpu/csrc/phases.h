/* What the decoder's and the encoder's passes share: scratch rows, items of work, and pausing. */
#pragma once

#include "kernels.h"

/* A pass stops between layers while `*word` is below `below`. `word` may be NULL. */
typedef struct {
    const int32_t *word;
    int below;
} Pause;

static inline bool should_pause(Pause pause) {
    return pause.word && __atomic_load_n(pause.word, __ATOMIC_RELAXED) < pause.below;
}

/* The data is NULL if memory ran out. The caller frees it. */
Rows allocate_rows(int rows, int columns, bool narrow);

/* Room for the input of any product of up to this size, in the form that its weights take. */
Rows allocate_converted(int rows, int inputs);

/* Converts the job's input into `converted` if need be, chooses its blocks of rows, and runs it. */
void run_product(Pool *pool, const Kernels *kernels, Product job, Rows converted);

/* Cuts the queries of each sequence's `counts` rows into `tiles`, and runs the job on them. */
void run_attention(Pool *pool, const Kernels *kernels, Attention job, QueryTile *tiles,
                   const int32_t *counts, int sequences, int kv_heads);
