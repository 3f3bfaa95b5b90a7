/* The gated delta rule, token by token in float32. models/blocks/recurrent.py has the maths.
 *
 * The columns of a head's matrix S do not depend on each other, so a strip of them stays in the L1
 * cache for a tile of rows. Each row makes one pass over the strip, which updates it and multiplies
 * it by this row's query and the next row's key. Only a tile's first key needs a pass of its own,
 * and that sums in the same order, so no result depends on where a tile or a batch begins. */
#pragma once

enum {
    MAX_STRIP_VECS = 2, /* the width of a strip of S, unless value_dim allows only one vector */
    CHAINS = 2, /* a sum over the rows of S is split in this many, to hide the latency of adding */
    ROWS_AHEAD = 4, /* at which inputs are prefetched */
};

/* What one item works on. */
typedef struct {
    SequenceRows sequence;
    int head, column, columns; /* a value head, and a range of its columns */
    int q, k, v;               /* the first channel of each */
} HeadPart;

/* The inputs of the recurrence for some of a sequence's rows. */
typedef struct {
    int first, rows;
    Rows q, k, v;
    float decay[DELTA_TILE_ROWS], beta[DELTA_TILE_ROWS];
} DeltaTile;

/* A vector times a strip of S. */
typedef struct {
    vec chains[CHAINS][MAX_STRIP_VECS];
} StripProduct;

INLINE vec total_of(const StripProduct *product, int j) {
    vec total = product->chains[0][j];
    UNROLLED_FOR (int chain = 1; chain < CHAINS; chain++) total += product->chains[chain][j];
    return total;
}

INLINE void add_term(StripProduct *product, int chain, int j, float factor, vec s) {
    product->chains[chain][j] = multiply_add(splat(factor), s, product->chains[chain][j]);
}

INLINE StripProduct multiply_strip(int vecs, const float *k, const float *strip, int key_dim) {
    StripProduct product = {0};
    for (int i = 0; i < key_dim; i += CHAINS)
        UNROLLED_FOR (int chain = 0; chain < CHAINS; chain++)
            UNROLLED_FOR (int j = 0; j < vecs; j++, strip += LANES)
                add_term(&product, chain, j, k[i + chain], load(strip));
    return product;
}

/* Advances a strip by row `r` of the tile, and writes that row's q @ S to `out`. `recalled` comes
 * in as this row's k @ S, and goes out as the next row's. */
INLINE void advance_strip(int vecs, bool is_decode, float *out, float *to, const float *from,
                          StripProduct *recalled, const DeltaTile *tile, int r, int column,
                          int key_dim) {
    const float *q = row_at(tile->q, r), *k = row_at(tile->k, r);
    const float *next_k = row_at(tile->k, min(r + 1, tile->rows - 1));
    vec decay = splat(tile->decay[r]), delta[MAX_STRIP_VECS];
    UNROLLED_FOR (int j = 0; j < vecs; j++) {
        vec v = load(row_at(tile->v, r) + column + j * LANES);
        delta[j] = (v - total_of(recalled, j) * decay) * tile->beta[r];
    }
    StripProduct answer = {0}, next = {0};
    for (int i = 0; i < key_dim; i += CHAINS) {
        UNROLLED_FOR (int chain = 0; chain < CHAINS; chain++) {
            float k_i = k[i + chain], q_i = q[i + chain], next_k_i = next_k[i + chain];
            UNROLLED_FOR (int j = 0; j < vecs; j++, from += LANES, to += LANES) {
                vec s = multiply_add(splat(k_i), delta[j], load(from) * decay);
                add_term(&answer, chain, j, q_i, s);
                if (is_decode) {
                    /* A decode waits on memory. It reads the next strip while it writes this one,
                     * and does not fetch the lines that it only overwrites. */
                    if (j * LANES % STRIP == 0) __builtin_prefetch(from + key_dim * vecs * LANES);
                    store_uncached(to, s);
                } else {
                    add_term(&next, chain, j, next_k_i, s);
                    store(to, s);
                }
            }
        }
    }
    UNROLLED_FOR (int j = 0; j < vecs; j++) store(out + j * LANES, total_of(&answer, j));
    *recalled = next;
}

/* Runs a tile's rows over the strip at `column` of the part. From its first row on, a sequence
 * keeps its state in the slot that its last row names. */
INLINE void run_strip(int vecs, const DeltaRuleJob *job, const HeadPart *part,
                      const DeltaTile *tile, int column) {
    const SequenceRows sequence = part->sequence;
    const int key_dim = job->rule->key_dim, last = sequence.end - 1;
    int output = part->head * job->rule->value_dim + part->column + column;
    Rows strips = columns_from(job->rule->matrices, output * key_dim);
    size_t bytes = (size_t)key_dim * vecs * sizeof(vec);

    float *strip = row_at(strips, sequence.write_slots[last]);
    const float *from = strip;
    if (tile->first == sequence.first) {
        if (sequence.read_slot < 0) memset(strip, 0, bytes);
        else from = row_at(strips, sequence.read_slot);
    }
    StripProduct recalled = multiply_strip(vecs, tile->k.data, from, key_dim);
    if (sequence.first == last && from != strip) {
        float *out = row_at(job->mixed, last) + output;
        advance_strip(vecs, true, out, strip, from, &recalled, tile, 0, column, key_dim);
        return;
    }
    for (int r = 0, row = tile->first; r < tile->rows; r++, row++, from = strip) {
        float *out = row_at(job->mixed, row) + output;
        advance_strip(vecs, false, out, strip, from, &recalled, tile, r, column, key_dim);
        if (row < last && sequence.write_slots[row] >= 0)
            memmove(row_at(strips, sequence.write_slots[row]), strip, bytes);
    }
}

INLINE void scale_to_length(float *x, int size, float length) {
    float factor = length * inverse_rms(x, 0, size, 1, 1e-6f);
    for (int c = 0; c < size; c += LANES) store(x + c, load(x + c) * factor);
}

INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

/* Convolves some channels of a row. Rows lie far apart, which no prefetcher follows. */
INLINE void convolve_input(float *out, const DeltaRuleJob *job, const HeadPart *part, int row,
                           int first, int count) {
    for (int c = 0; row + ROWS_AHEAD < part->sequence.end && c < count; c += STRIP)
        __builtin_prefetch(row_at(job->qkv, row + ROWS_AHEAD) + first + c);
    convolve_row(out, &job->rule->conv, job->qkv, part->sequence, row, first, count, true);
}

static void fill_tile(DeltaTile *tile, const DeltaRuleJob *job, const HeadPart *part) {
    const DeltaRule *d = job->rule;
    for (int r = 0, row = tile->first; r < tile->rows; r++, row++) {
        convolve_input(row_at(tile->q, r), job, part, row, part->q, d->key_dim);
        convolve_input(row_at(tile->k, r), job, part, row, part->k, d->key_dim);
        convolve_input(row_at(tile->v, r), job, part, row, part->v, part->columns);
        scale_to_length(row_at(tile->q, r), d->key_dim, 1 / sqrtf((float)d->key_dim));
        scale_to_length(row_at(tile->k, r), d->key_dim, 1);
    }
    for (int r = 0, row = tile->first, head = part->head; r < tile->rows; r++, row++) {
        float step = softplus(row_at(job->alpha, row)[head] + d->dt_bias[head]);
        tile->decay[r] = expf(d->decay_rate[head] * step);
        tile->beta[r] = 1 / (1 + expf(-row_at(job->beta, row)[head]));
    }
}

/* Out of line, so that the compiler moves none of its arithmetic across a change of mode. */
__attribute__((noinline)) static void run_head_part(const DeltaRuleJob *job, const HeadPart *part,
                                                    int thread) {
    const DeltaRule *d = job->rule;
    Rows q = rows_from(job->tiles, thread * DELTA_TILE_ROWS);
    DeltaTile tile = {
        .q = q, .k = columns_from(q, d->key_dim), .v = columns_from(q, 2 * d->key_dim)};
    int vecs = d->value_dim % (MAX_STRIP_VECS * LANES) ? 1 : MAX_STRIP_VECS;
    for (tile.first = part->sequence.first; tile.first < part->sequence.end;
         tile.first += tile.rows) {
        tile.rows = min(DELTA_TILE_ROWS, part->sequence.end - tile.first);
        fill_tile(&tile, job, part);
        for (int column = 0; column < part->columns; column += vecs * LANES) {
            if (vecs == 1) run_strip(1, job, part, &tile, column);
            else run_strip(MAX_STRIP_VECS, job, part, &tile, column);
        }
    }
}

static void delta_rule(const void *argument, int item, int thread) {
    const DeltaRuleJob *job = argument;
    const DeltaRule *d = job->rule;
    int head = item / job->parts % d->value_heads, group = d->value_heads / d->key_heads;
    int key_head = d->tiled_heads ? head % d->key_heads : head / group;
    int columns = d->value_dim / job->parts, column = item % job->parts * columns;
    HeadPart part = {
        .sequence = rows_of(job->slots, item / job->parts / d->value_heads),
        .head = head,
        .column = column,
        .columns = columns,
        .q = key_head * d->key_dim,
        .k = (d->key_heads + key_head) * d->key_dim,
        .v = 2 * d->key_heads * d->key_dim + head * d->value_dim + column,
    };
    /* Where no key writes, S decays to denormals and stays there. */
    FloatMode mode = flush_denormals();
    run_head_part(job, &part, thread);
    restore_float_mode(mode);

    store_history(&d->conv, job->qkv, part.sequence, part.v, columns);
    if (column == 0 && head == (d->tiled_heads ? key_head : key_head * group)) {
        /* Of the items that share a key head, the first stores its history. */
        store_history(&d->conv, job->qkv, part.sequence, part.q, d->key_dim);
        store_history(&d->conv, job->qkv, part.sequence, part.k, d->key_dim);
    }
    finish_uncached_stores();
}

static void gated_norm(const void *argument, int row, int thread) {
    const DeltaRuleJob job = *(const DeltaRuleJob *)argument;
    const DeltaRule d = *job.rule;
    for (int first = 0; first < d.value_heads * d.value_dim; first += d.value_dim) {
        const float *x = row_at(job.mixed, row) + first, *gate = row_at(job.gate, row) + first;
        float inverse = inverse_rms(x, 0, d.value_dim, d.value_dim, d.norm.eps);
        for (int c = 0; c < d.value_dim; c += LANES) {
            vec g = load(gate + c), y = load(x + c) * inverse * load(d.norm.gain + c);
            /* silu(g) is g * sigmoid(g). */
            y = (d.sigmoid_gate ? y : y * g) / (1.0f + exponential(-g));
            put(job.out, row, first + c, y);
        }
    }
}
