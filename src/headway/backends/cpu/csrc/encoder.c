#include "encoder.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

bool encoder_open(Encoder *encoder) {
    const EncoderShape *shape = &encoder->shape;
    int rows = shape->max_rows;
    bool narrow = encoder->kernels->narrows && shape->all_bf16;
    EncoderScratch s = encoder->scratch = (EncoderScratch){
        .normed = allocate_rows(rows, shape->width, narrow),
        .qkv = allocate_rows(rows, 3 * shape->width, false),
        .attended = allocate_rows(rows, shape->width, narrow),
        .activated = allocate_rows(rows, shape->intermediate, narrow),
        .converted = allocate_converted(rows, max(shape->width, shape->intermediate)),
        .scores = allocate_rows(shape->threads * MAX_TILE_ROWS, rows + PANEL, false),
        .cache = calloc((size_t)rows * 2 * STRIP * (size_t)shape->width, sizeof(half)),
        .pages = calloc((size_t)rows, sizeof(int32_t)),
        .places = calloc((size_t)rows, sizeof(Place)),
        .horizons = calloc((size_t)rows, sizeof(Place)),
        .ones = calloc((size_t)rows, sizeof(int32_t)),
        .tiles = calloc((size_t)rows, sizeof(QueryTile)),
    };
    encoder->pool = pool_create(shape->threads);
    if (!(encoder->pool && s.normed.data && s.qkv.data && s.attended.data && s.activated.data &&
          s.converted.data && s.scores.data && s.cache && s.pages && s.places && s.horizons &&
          s.ones && s.tiles))
        return false;
    for (int i = 0; i < rows; i++) s.pages[i] = i, s.ones[i] = 1;
    return true;
}

void encoder_close(Encoder *encoder) {
    EncoderScratch s = encoder->scratch;
    void *blocks[] = {s.normed.data,    s.qkv.data,    s.attended.data, s.activated.data,
                      s.converted.data, s.scores.data, s.cache,         s.pages,
                      s.places,         s.horizons,    s.ones,          s.tiles};
    for (size_t i = 0; i < sizeof blocks / sizeof *blocks; i++) free(blocks[i]);
    if (encoder->pool) pool_destroy(encoder->pool);
}

static void apply(const Encoder *encoder, const Linear *linear, Product job) {
    job.w = &linear->weight;
    job.bias = linear->bias;
    job.activation = encoder->shape.activation;
    run_product(encoder->pool, encoder->kernels, job, encoder->scratch.converted);
}

/* Normalises `hidden` in place, and returns it in the form that a product takes. */
static Rows normalise(const Encoder *encoder, Rows hidden, Affine affine, int rows) {
    const EncoderShape *shape = &encoder->shape;
    Rows copy = encoder->scratch.normed;
    LayerNorm job = {hidden, copy, affine.gain, affine.bias, rows, shape->width, shape->norm_eps};
    pool_run(encoder->pool, encoder->kernels->layer_norm, &job, ceil_div(rows, ROWS_PER_ITEM));
    return copy.narrow ? copy : hidden;
}

/* Gives each sequence its pages of a cache that lasts one layer, and each row its place there. */
static Cache place_rows(const Encoder *encoder, const EncoderBatch *batch) {
    const EncoderScratch *s = &encoder->scratch;
    Cache cache = {s->cache, .head_dim = encoder->shape.width / encoder->shape.heads};
    for (int i = 0, row = 0; i < batch->sequences; i++) {
        int length = batch->lengths[i];
        for (int position = 0; position < length; position++, row++) {
            s->places[row] = (Place){s->pages + cache.pages, position};
            s->horizons[row] = (Place){s->pages + cache.pages, length - 1};
        }
        cache.pages += ceil_div(length, STRIP);
    }
    return cache;
}

/* Computes every row's query, key and value, and caches the last two. */
static void project(const Encoder *encoder, const EncoderLayer *layer, const EncoderBatch *batch,
                    Cache cache) {
    const EncoderScratch *s = &encoder->scratch;
    int rows = batch->rows, heads = encoder->shape.heads;
    Rows normed = normalise(encoder, batch->hidden, layer->attention_norm, rows);
    apply(encoder, &layer->qkv, (Product){s->qkv, normed, .finish = STORE, .rows = rows});
    Rotation job = {s->qkv,       .places = s->places, .cache = cache,
                    .rows = rows, .heads = heads,      .kv_heads = heads};
    pool_run(encoder->pool, encoder->kernels->rotate, &job, ceil_div(rows, ROWS_PER_ITEM));
}

/* Moves each sequence's first row to the front. */
static void keep_first_rows(const Encoder *encoder, const EncoderBatch *batch) {
    const EncoderScratch *s = &encoder->scratch;
    size_t bytes = (size_t)encoder->shape.width * sizeof(float);
    for (int i = 0, row = 0; i < batch->sequences; row += batch->lengths[i++]) {
        memmove(row_at(batch->hidden, i), row_at(batch->hidden, row), bytes);
        memmove(row_at(s->qkv, i), row_at(s->qkv, row), bytes);
        s->horizons[i] = s->horizons[row];
    }
}

static void attend(const Encoder *encoder, Cache cache, const int32_t *counts, int sequences) {
    const EncoderScratch *s = &encoder->scratch;
    Attention job = {
        .out = s->attended,
        .qkv = s->qkv,
        .scores = s->scores,
        .places = s->horizons,
        .cache = cache,
        .group = 1,
        .scale = 1.0f / sqrtf((float)cache.head_dim),
    };
    run_attention(encoder->pool, encoder->kernels, job, s->tiles, counts, sequences,
                  encoder->shape.heads);
}

static void run_layer(const Encoder *encoder, const EncoderBatch *batch, Cache cache, int index) {
    const EncoderScratch *s = &encoder->scratch;
    const EncoderLayer *layer = &encoder->layers[index];
    bool last = index == encoder->num_layers - 1, drops = last && batch->first_only;
    Rows hidden = batch->hidden;

    project(encoder, layer, batch, cache);
    /* No later layer needs the last one's output, so unread rows end with their keys and values. */
    if (drops) keep_first_rows(encoder, batch);
    int rows = drops ? batch->sequences : batch->rows;
    attend(encoder, cache, drops ? s->ones : batch->lengths, batch->sequences);
    apply(encoder, &layer->o, (Product){hidden, s->attended, .finish = ADD, .rows = rows});

    Rows normed = normalise(encoder, hidden, layer->mlp_norm, rows);
    apply(encoder, &layer->up, (Product){s->activated, normed, .finish = ACTIVATE, .rows = rows});
    apply(encoder, &layer->down, (Product){hidden, s->activated, .finish = ADD, .rows = rows});
    if (last) normalise(encoder, hidden, encoder->final_norm, rows);
}

int encoder_run(const Encoder *encoder, const EncoderBatch *batch, int first, int end) {
    pool_wake(encoder->pool);
    Cache cache = place_rows(encoder, batch);
    int index = first;
    for (; index < end && !should_pause(batch->pause); index++)
        run_layer(encoder, batch, cache, index);
    pool_rest(encoder->pool);
    return index;
}
