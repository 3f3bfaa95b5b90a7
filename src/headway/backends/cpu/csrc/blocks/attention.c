/* Attention over the whole sequence, a sliding window, or the blocks that an indexer chooses. */
#include "paged_attention.h"

typedef struct {
    Block block;
    Attention attention;
    bool has_gate, shares_kv;
    Projection index_qk; /* has no parts if there is no indexer */
    Projection qkv;      /* those of q, the gate, k and v that the layer has */
    Linear out;
    Rows projected; /* the outputs of `index_qk`, and then those of `qkv` */
    Rows attended;
    AttentionScratch scratch;
} AttentionBlock;

static void take_scratch(Block *block, Arena *arena) {
    AttentionBlock *self = (AttentionBlock *)block;
    const Attention *a = &self->attention;
    int rows = arena->max_rows;
    self->projected = take_rows(arena, rows, self->index_qk.width + self->qkv.width, false);
    self->attended = take_rows(arena, rows, a->heads * a->head_dim, arena->narrow);
    self->scratch = take_attention_scratch(a, arena);
}

static void run(const Block *block, Pass *pass, Rows x, Output output) {
    const AttentionBlock *self = (const AttentionBlock *)block;
    const Attention *a = &self->attention;
    Rows qkv = columns_from(self->projected, self->index_qk.width);
    run_projection(pass, &self->index_qk, self->projected, x);
    run_projection(pass, &self->qkv, qkv, x);
    AttentionJob job = {
        .attention = a,
        .q = qkv,
        .out = self->attended,
        .index_q = self->projected,
        .index_k = part_of(&self->index_qk, self->projected, 1),
        .scratch = self->scratch,
    };
    if (self->has_gate) job.gate = part_of(&self->qkv, qkv, 1);
    if (!self->shares_kv) {
        job.k = part_of(&self->qkv, qkv, 1 + self->has_gate);
        job.v = part_of(&self->qkv, qkv, self->qkv.count - 1);
    }
    run_rope_and_cache(pass, &job);
    /* Keys and values are in the cache now. All that is still needed lies before them. */
    int needed = self->index_qk.width + self->qkv.columns[self->has_gate] + a->heads * a->head_dim;
    drop_unread_rows(pass, self->projected, needed);
    run_attention(pass, &job);
    run_output(pass, &self->out, self->attended, output);
}

static void read_qkv(Transformer *model, AttentionBlock *self, PyObject *fields) {
    const Attention *a = &self->attention;
    self->has_gate = bool_field(fields, "output_gate");
    self->shares_kv = bool_field(fields, "shares_kv");
    bool k_as_v = bool_field(fields, "k_as_v");
    int outputs[MAX_PARTS], queries = 1 + self->has_gate;
    int count = queries + (self->shares_kv ? 0 : 2 - k_as_v);
    for (int i = 0; i < count; i++)
        outputs[i] = (i < queries ? a->heads : a->kv_heads) * a->head_dim;
    self->qkv = read_projection(model, fields, "qkv", count, outputs, model->width);
}

static void read_indexer(Transformer *model, AttentionBlock *self, PyObject *fields) {
    const Attention *a = &self->attention;
    Indexer *indexer = &self->attention.indexer;
    int heads = indexer->heads = int_field(fields, "heads", 1, MAX_HEADS);
    int head_dim = indexer->head_dim = multiple_field(fields, "head_dim", STRIP, MAX_HEAD_DIM);
    int block_size = indexer->block_size = int_field(fields, "block_size", 1, STRIP);
    indexer->top_k = int_field(fields, "top_k", 1, MAX_SIZE);
    require(a->causal && !a->window && !self->shares_kv,
            "sparse attention must be causal, with no window and with keys of its own");
    require(2 * a->rope.pairs <= head_dim, "frequencies must fit in the indexer's heads");
    if (!require(block_size && STRIP % block_size == 0, "block_size must divide 16")) return;

    self->index_qk =
        read_projection(model, fields, "qk", 2, (int[]){heads * head_dim, head_dim}, model->width);
    indexer->q_norm = read_rms_norm(model, fields, "q_norm", head_dim, OPTIONAL);
    indexer->k_norm = read_rms_norm(model, fields, "k_norm", head_dim, OPTIONAL);
    int token_size = head_dim + head_dim / block_size;
    KVCache cache = {.pages = a->cache.pages, .token_size = token_size, .by_token = true};
    indexer->cache = read_pages(model, fields, cache, 1, head_dim);
}

Block *read_attention(Transformer *model, PyObject *fields) {
    AttentionBlock *self = allocate(model, sizeof *self);
    if (!self) return NULL;
    self->block = (Block){take_scratch, run};
    Attention *a = &self->attention;
    a->heads = int_field(fields, "heads", 1, MAX_HEADS);
    a->kv_heads = int_field(fields, "kv_heads", 1, MAX_HEADS);
    a->head_dim = a->value_dim = multiple_field(fields, "head_dim", STRIP, MAX_HEAD_DIM);
    a->scale = float_field(fields, "scale");
    a->causal = bool_field(fields, "causal");
    a->window = int_field(fields, "window", 0, MAX_CONTEXT);
    require(a->kv_heads && a->heads % a->kv_heads == 0, "heads must be a multiple of kv_heads");
    require(a->causal || !a->window, "only causal attention can have a window");

    read_qkv(model, self, fields);
    self->out = read_linear(model, fields, "o", model->width, a->heads * a->head_dim);
    a->q_norm = read_rms_norm(model, fields, "q_norm", a->head_dim, OPTIONAL);
    a->k_norm = read_rms_norm(model, fields, "k_norm", a->head_dim, OPTIONAL);
    a->v_norm = read_rms_norm(model, fields, "v_norm", a->head_dim, OPTIONAL);
    a->rope = read_rope(model, field(fields, "rope"), a->head_dim);
    a->sinks = read_vector(model, fields, "sinks", a->heads, OPTIONAL);
    PyObject *indexer = optional_field(fields, "indexer");
    bool by_token = indexer != NULL;
    read_cache(model, a, fields, 2 * a->head_dim, by_token);
    if (indexer) read_indexer(model, self, indexer);
    return &self->block;
}
