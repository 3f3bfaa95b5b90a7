/* Attention over the whole sequence, or over a sliding window. */
#include "../block.h"

enum { MAX_HEADS = 1024 };

typedef struct {
    Block block;
    Attention attention;
    bool has_gate, shares_kv;
    Projection qkv; /* those of q, the gate, k and v that the layer has */
    Linear out;
    Rows projected, attended, scores;
    QueryTile *tiles;
} AttentionBlock;

static void take_scratch(Block *block, Arena *arena) {
    AttentionBlock *self = (AttentionBlock *)block;
    const Attention *a = &self->attention;
    int rows = arena->max_rows;
    self->projected = take_rows(arena, rows, self->qkv.width, false);
    self->attended = take_rows(arena, rows, a->heads * a->head_dim, arena->narrow);
    self->tiles = take_bytes(arena, sizeof(QueryTile) * rows * (a->heads / a->kv_heads));
    self->scores =
        take_rows(arena, arena->threads * MAX_TILE_ROWS, arena->max_context + PANEL, false);
}

/* Cuts each sequence's queries under one KV head into tiles, and returns their number. */
static int cut_query_tiles(const Pass *pass, QueryTile *out, int group) {
    const Scratch *s = &pass->model->scratch;
    int tiles = 0, query = 0;
    for (int row = 1; row <= pass->rows; row++) {
        if (row < pass->rows && s->row_info[row].sequence == s->row_info[row - 1].sequence)
            continue;
        while (query < row * group) {
            int count = min(pass->model->kernels->tile_rows, row * group - query);
            out[tiles++] = (QueryTile){query, count};
            query += count;
        }
    }
    return tiles;
}

static void run(const Block *block, Pass *pass, Rows x, Output output) {
    const AttentionBlock *self = (const AttentionBlock *)block;
    const Attention *a = &self->attention;
    const Transformer *model = pass->model;
    run_projection(pass, &self->qkv, self->projected, x);
    AttentionJob job = {
        .block = a,
        .out = self->attended,
        .q = part_of(&self->qkv, self->projected, 0),
        .rotations = model->scratch.rotations,
        .has_rotations = a->rope.frequencies == pass->frequencies,
        .scores = self->scores,
        .row_info = model->scratch.row_info,
        .pages = a->window ? pass->batch->window_pages : pass->batch->pages,
        .tiles = self->tiles,
        .rows = pass->rows,
    };
    if (self->has_gate) job.gate = part_of(&self->qkv, self->projected, 1);
    if (!self->shares_kv) {
        job.k = part_of(&self->qkv, self->projected, 1 + self->has_gate);
        job.v = part_of(&self->qkv, self->projected, self->qkv.count - 1);
    }
    run_by_rows(model, model->kernels->rope_and_cache, &job, pass->rows);
    if (a->rope.frequencies) pass->frequencies = a->rope.frequencies;
    drop_unread_rows(pass, job.q, self->qkv.columns[self->has_gate] + a->heads * a->head_dim);
    job.num_tiles = cut_query_tiles(pass, self->tiles, a->heads / a->kv_heads);
    pool_run(model->pool, model->kernels->attend, &job, job.num_tiles * a->kv_heads);
    run_output(pass, &self->out, self->attended, output);
}

static void read_cache(Transformer *model, Attention *a, PyObject *array) {
    ArraySpec spec = {
        "cache", 'H', 4, {a->kv_heads, ANY, 2, a->head_dim * STRIP}, .writable = true};
    half *data = borrow(&model->buffers, array, &spec);
    a->cache = (KVCache){data, (int)spec.shape[1], a->head_dim};
    require(a->cache.pages > 0, "a cache must have a page");
    PagePool *pool = a->window ? &model->sliding : &model->full;
    pool->pages = pool->pages ? min(pool->pages, a->cache.pages) : a->cache.pages;
    pool->window = max(pool->window, a->window);
}

static Rope read_rope(Transformer *model, PyObject *fields, int head_dim) {
    if (fields == Py_None) return (Rope){0};
    ArraySpec spec = {"frequencies", 'f', 1, {ANY}};
    const float *frequencies = borrow(&model->buffers, field(fields, "frequencies"), &spec);
    Rope rope = {frequencies, (int)spec.shape[0], float_field(fields, "magnitude")};
    require(within(rope.pairs, 1, head_dim / 2), "frequencies must fit in a head");
    model->widest_rotation = max(model->widest_rotation, 2 * rope.pairs);
    return rope;
}

static void read_qkv(Transformer *model, AttentionBlock *self, PyObject *fields) {
    const Attention *a = &self->attention;
    self->has_gate = int_field(fields, "output_gate", false, true);
    self->shares_kv = int_field(fields, "shares_kv", false, true);
    bool k_as_v = int_field(fields, "k_as_v", false, true);
    int outputs[MAX_PARTS], queries = 1 + self->has_gate;
    int count = queries + (self->shares_kv ? 0 : 2 - k_as_v);
    for (int i = 0; i < count; i++)
        outputs[i] = (i < queries ? a->heads : a->kv_heads) * a->head_dim;
    self->qkv = read_projection(model, field(fields, "qkv"), "qkv", count, outputs, model->width);
}

Block *read_attention(Transformer *model, PyObject *fields) {
    AttentionBlock *self = allocate(model, sizeof *self);
    if (!self) return NULL;
    self->block = (Block){take_scratch, run};
    Attention *a = &self->attention;
    a->heads = int_field(fields, "heads", 1, MAX_HEADS);
    a->kv_heads = int_field(fields, "kv_heads", 1, MAX_HEADS);
    a->head_dim = int_field(fields, "head_dim", STRIP, MAX_HEAD_DIM);
    a->scale = float_field(fields, "scale");
    a->causal = int_field(fields, "causal", false, true);
    a->window = int_field(fields, "window", 0, MAX_CONTEXT);
    require(a->kv_heads && a->heads % a->kv_heads == 0, "heads must be a multiple of kv_heads");
    require(a->head_dim % STRIP == 0, "head_dim must be a multiple of 16");
    require(a->causal || !a->window, "only causal attention can have a window");

    read_qkv(model, self, fields);
    self->out = read_linear(model, field(fields, "o"), "o", model->width, a->heads * a->head_dim);
    a->q_norm = read_norm(model, fields, "q_norm", a->head_dim);
    a->k_norm = read_norm(model, fields, "k_norm", a->head_dim);
    a->v_norm = read_norm(model, fields, "v_norm", a->head_dim);
    require(a->q_norm.kind != LAYER_NORM && a->k_norm.kind != LAYER_NORM &&
                a->v_norm.kind != LAYER_NORM,
            "the norms of heads must be RMS norms");
    a->rope = read_rope(model, field(fields, "rope"), a->head_dim);
    a->sinks = borrow_vector(&model->buffers, field(fields, "sinks"), "sinks", a->heads, true);
    read_cache(model, a, field(fields, "cache"));
    return &self->block;
}
