/* What attention and latent attention share: the steps from queries, keys and values to the
 * weighted sums. */
#pragma once

#include "../block.h"

enum { MAX_HEADS = 1024 };

/* `fields` may be None. The RoPE must fit in `columns`. */
Rope read_rope(Transformer *model, PyObject *fields, int columns);

/* Fills in a cache's type and data, and its pages if they are ANY. Its Hadamard transform takes the
 * largest power of two that divides `columns`. */
KVCache read_pages(Transformer *model, PyObject *fields, KVCache cache, int heads, int columns);

/* Reads the cache of a block whose sizes are known, and sets its span. */
void read_cache(Transformer *model, Attention *a, PyObject *fields, int token_size, bool by_token);

AttentionScratch take_attention_scratch(const Attention *a, Arena *arena);

/* The caller gives `job` its attention, its scratch and its activations, and these two fill in the
 * rest. Between them, the caller drops the unread rows. */
void run_rope_and_cache(Pass *pass, AttentionJob *job);
void run_attention(const Pass *pass, AttentionJob *job);
