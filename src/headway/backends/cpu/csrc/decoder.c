#include "decoder.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

bool decoder_open(Decoder *decoder) {
    const Shape *shape = &decoder->shape;
    int rows = shape->max_rows;
    bool narrow = decoder->kernels->narrows && shape->all_bf16;
    int widest = max(max(shape->width, shape->intermediate), shape->heads * shape->head_dim);
    Scratch s = decoder->scratch = (Scratch){
        .normed = allocate_rows(rows, shape->width, narrow),
        .qkv = allocate_rows(rows, qkv_columns(shape), false),
        .attended = allocate_rows(rows, shape->heads * shape->head_dim, narrow),
        .gated = allocate_rows(rows, shape->intermediate, narrow),
        .branch = allocate_rows(rows, shape->width, false),
        .converted = allocate_converted(rows, widest),
        .rotations = allocate_rows(rows, shape->head_dim, false),
        .scores = allocate_rows(shape->threads * MAX_TILE_ROWS, shape->max_context + PANEL, false),
        .places = calloc((size_t)rows, sizeof(Place)),
        .tiles = calloc((size_t)rows * (size_t)(shape->heads / shape->kv_heads), sizeof(QueryTile)),
    };
    decoder->pool = pool_create(shape->threads);
    return decoder->pool && s.normed.data && s.qkv.data && s.attended.data && s.gated.data &&
           s.branch.data && s.converted.data && s.rotations.data && s.scores.data && s.places &&
           s.tiles;
}

void decoder_close(Decoder *decoder) {
    Scratch s = decoder->scratch;
    void *blocks[] = {s.normed.data, s.qkv.data,       s.attended.data,  s.gated.data,
                      s.branch.data, s.converted.data, s.rotations.data, s.scores.data,
                      s.places,      s.tiles};
    for (size_t i = 0; i < sizeof blocks / sizeof *blocks; i++) free(blocks[i]);
    if (decoder->pool) pool_destroy(decoder->pool);
}

static void multiply(const Decoder *decoder, Product job) {
    job.activation = decoder->shape.activation;
    run_product(decoder->pool, decoder->kernels, job, decoder->scratch.converted);
}

static void normalise(const Decoder *decoder, Rows out, Rows x, const float *gain, bool add,
                      int rows) {
    const Shape *shape = &decoder->shape;
    Norm job = {out, x, gain, add, rows, shape->hidden_size, shape->width, shape->norm_eps};
    pool_run(decoder->pool, decoder->kernels->norm, &job, ceil_div(rows, ROWS_PER_ITEM));
}

/* hidden += x W', through the norm `gain` if there is one. */
static void add_branch(const Decoder *decoder, Rows hidden, Product job, const float *gain) {
    job.out = gain ? decoder->scratch.branch : hidden;
    job.finish = gain ? STORE : ADD;
    multiply(decoder, job);
    if (gain) normalise(decoder, hidden, job.out, gain, true, job.rows);
}

/* Fills in each row's place, and returns the number of rows. */
static int place_rows(const Decoder *decoder, const Step *step) {
    int rows = 0;
    for (int s = 0; s < step->sequences; s++) {
        const int32_t *pages = step->pages + (size_t)s * (size_t)step->table_width;
        for (int i = 0; i < step->counts[s]; i++)
            decoder->scratch.places[rows++] = (Place){pages, step->starts[s] + i};
    }
    return rows;
}

static void fill_rotations(const Decoder *decoder, const float *frequencies, int rows) {
    int pairs = decoder->shape.head_dim / 2;
    for (int row = 0; row < rows; row++) {
        float *rotation = row_at(decoder->scratch.rotations, row);
        for (int d = 0; d < pairs; d++) {
            float angle = (float)decoder->scratch.places[row].position * frequencies[d];
            rotation[d] = cosf(angle);
            rotation[pairs + d] = sinf(angle);
        }
    }
}

/* Computes every row's query, key and value, and caches the last two. */
static void project(const Decoder *decoder, const Layer *layer, Rows hidden, int rows) {
    const Shape *shape = &decoder->shape;
    const Scratch *s = &decoder->scratch;
    normalise(decoder, s->normed, hidden, layer->attention_norm, false, rows);
    /* In order, since a part's padding spills into the next one's place. */
    Rows out = s->qkv;
    for (int part = 0; part < 3 && layer->qkv[part].data; part++) {
        multiply(decoder, (Product){out, s->normed, &layer->qkv[part], STORE, .rows = rows});
        out.data += (part ? shape->kv_heads : shape->heads) * shape->head_dim;
    }
    Rotation job = {
        .qkv = s->qkv,
        .rotations = s->rotations,
        .places = s->places,
        .cache = layer->cache,
        .bias = layer->qkv_bias,
        .q_gain = layer->q_norm,
        .k_gain = layer->k_norm,
        .rows = rows,
        .heads = shape->heads,
        .kv_heads = shape->kv_heads,
        .eps = shape->norm_eps,
    };
    pool_run(decoder->pool, decoder->kernels->rotate, &job, ceil_div(rows, ROWS_PER_ITEM));
}

/* Moves the rows that will be read to the front, and returns their number. */
static int drop_unread_rows(const Decoder *decoder, const Step *step) {
    const Shape *shape = &decoder->shape;
    const Scratch *s = &decoder->scratch;
    size_t query_bytes = (size_t)(shape->heads * shape->head_dim) * sizeof(float);
    size_t hidden_bytes = (size_t)shape->width * sizeof(float);
    int kept = 0;
    for (int i = 0, end = 0; i < step->sequences; i++) {
        end += step->counts[i];
        for (int row = end - step->reads[i]; row < end; row++, kept++) {
            memmove(row_at(step->hidden, kept), row_at(step->hidden, row), hidden_bytes);
            memmove(row_at(s->qkv, kept), row_at(s->qkv, row), query_bytes);
            s->places[kept] = s->places[row];
        }
    }
    return kept;
}

static void attend(const Decoder *decoder, const Layer *layer, const int32_t *counts,
                   int sequences) {
    const Shape *shape = &decoder->shape;
    const Scratch *s = &decoder->scratch;
    Attention job = {
        .out = s->attended,
        .qkv = s->qkv,
        .scores = s->scores,
        .places = s->places,
        .cache = layer->cache,
        .group = shape->heads / shape->kv_heads,
        .window = layer->window,
        .scale = shape->attention_scale,
    };
    run_attention(decoder->pool, decoder->kernels, job, s->tiles, counts, sequences,
                  shape->kv_heads);
}

static void run_layer(const Decoder *decoder, const Step *step, int index, int rows) {
    const Scratch *s = &decoder->scratch;
    const Layer *layer = &decoder->layers[index];
    bool last = decoder->final_norm && index == decoder->num_layers - 1;

    project(decoder, layer, step->hidden, rows);
    /* No later layer needs the last one's output, so unread rows end with their keys and values. */
    if (last) rows = drop_unread_rows(decoder, step);
    attend(decoder, layer, last ? step->reads : step->counts, step->sequences);
    Product o = {.x = s->attended, .w = &layer->o, .rows = rows};
    add_branch(decoder, step->hidden, o, layer->post_attention_norm);

    normalise(decoder, s->normed, step->hidden, layer->mlp_norm, false, rows);
    multiply(decoder, (Product){s->gated, s->normed, &layer->gate_up, GATE, .rows = rows});
    Product down = {.x = s->gated, .w = &layer->down, .rows = rows};
    add_branch(decoder, step->hidden, down, layer->post_mlp_norm);
}

int decoder_run(const Decoder *decoder, const Step *step, int first, int end) {
    pool_wake(decoder->pool);
    int rows = place_rows(decoder, step), index = first;
    size_t frequency_bytes = (size_t)(decoder->shape.head_dim / 2) * sizeof(float);
    for (; index < end && !should_pause(step->pause); index++) {
        const Layer *layer = &decoder->layers[index];
        if (index == first || memcmp(layer->frequencies, layer[-1].frequencies, frequency_bytes))
            fill_rotations(decoder, layer->frequencies, rows);
        run_layer(decoder, step, index, rows);
    }
    pool_rest(decoder->pool);
    return index;
}

void decoder_logits(const Decoder *decoder, Rows logits, Rows hidden, int rows) {
    Rows normed = decoder->scratch.normed;
    pool_wake(decoder->pool);
    normalise(decoder, normed, hidden, decoder->final_norm, false, rows);
    multiply(decoder, (Product){logits, normed, &decoder->head, STORE, .rows = rows});
    pool_rest(decoder->pool);
}

void decoder_sample(const Decoder *decoder, const Sample *sample, int rows) {
    if (rows > 1) pool_wake(decoder->pool);
    pool_run(decoder->pool, decoder->kernels->sample, sample, rows);
    pool_rest(decoder->pool);
}
