/* Multi-head latent attention, run as attention with one KV head whose value is the start of its
 * key. Before and after it, each head is multiplied by a matrix of its own. */
#include "paged_attention.h"

#include <string.h>

enum { HEAD_BLOCK_ROWS = 4 * ROWS_PER_DECODE }; /* rows in one item of a head's matmul */

typedef struct {
    Block block;
    Attention attention; /* its value_dim is the latent's size */
    int q_rank, plain_dim, rope_dim, value_dim;
    Projection q_a_and_kv_a;
    Norm q_norm, kv_norm;
    Linear q_b, out;
    Linear *k_b, *v_b; /* (heads,) */

    Rows projected; /* (max_rows, q_a_and_kv_a.width) */
    /* These have no padding, so that they can also be read as a row for each head of each row. */
    Rows q;         /* (max_rows, heads * (plain_dim + rope_dim)) */
    Rows queries;   /* (max_rows, heads * head_dim), which attention's result replaces */
    Rows values;    /* (max_rows, heads * value_dim) */
    Rows converted; /* (max_rows * heads) the input of k_b or v_b */
    AttentionScratch scratch;
} LatentAttention;

static Rows take_heads(Arena *arena, int heads, int head_dim) {
    size_t stride = (size_t)heads * (size_t)head_dim;
    return (Rows){take_bytes(arena, (size_t)arena->max_rows * stride * sizeof(float)), stride};
}

static void take_scratch(Block *block, Arena *arena) {
    LatentAttention *self = (LatentAttention *)block;
    const Attention *a = &self->attention;
    self->projected = take_rows(arena, arena->max_rows, self->q_a_and_kv_a.width, false);
    self->q = take_heads(arena, a->heads, self->plain_dim + self->rope_dim);
    self->queries = take_heads(arena, a->heads, a->head_dim);
    self->values = take_heads(arena, a->heads, self->value_dim);
    self->converted =
        take_converted(arena, arena->max_rows * a->heads, max(self->plain_dim, a->value_dim));
    self->scratch = take_attention_scratch(a, arena);
}

/* A matmul for each head. An item is one panel of one head, for one block of rows. */
typedef struct {
    Work *matmul;
    const Linear *linears;
    int heads, rows;
    Rows out, x; /* `x` has a row for each head of each row */
} HeadMatmuls;

static void multiply_head(const void *argument, int item, int thread) {
    const HeadMatmuls *job = argument;
    int panels = job->linears->weight.outputs / PANEL, head = item / panels % job->heads;
    int first = item / panels / job->heads * HEAD_BLOCK_ROWS;
    int rows = min(HEAD_BLOCK_ROWS, job->rows - first);
    int32_t x_rows[HEAD_BLOCK_ROWS];
    for (int r = 0; r < rows; r++) x_rows[r] = (first + r) * job->heads + head;
    Rows out = columns_from(rows_from(job->out, first), (int)job->out.stride / job->heads * head);
    Matmul matmul = matmul_of(&job->linears[head], out, job->x, rows);
    matmul.x_rows = x_rows;
    matmul.block_rows = rows;
    job->matmul(&matmul, item % panels, thread);
}

/* Multiplies the start of each head of `x`, into the start of that head of `out`. */
static void run_by_heads(const LatentAttention *self, const Pass *pass, const Linear *linears,
                         Rows out, Rows x) {
    const Transformer *model = pass->model;
    const Matrix *w = &linears->weight;
    int heads = self->attention.heads, rows = pass->rows;
    x = convert_input(model, w, self->converted, (Rows){x.data, x.stride / heads}, rows * heads);
    HeadMatmuls job = {model->kernels->matmul, linears, heads, rows, out, x};
    int items = ceil_div(rows, HEAD_BLOCK_ROWS) * heads * (w->outputs / PANEL);
    pool_run(model->pool, multiply_head, &job, items);
}

/* Copies the part of each head that turns from `q` to `queries`. An item is one row. */
static void copy_turned(const void *argument, int row, int thread) {
    const LatentAttention *self = argument;
    const Attention *a = &self->attention;
    const float *from = row_at(self->q, row) + self->plain_dim;
    float *to = row_at(self->queries, row) + a->value_dim;
    for (int h = 0; h < a->heads; h++, from += self->plain_dim + self->rope_dim, to += a->head_dim)
        memcpy(to, from, (size_t)self->rope_dim * sizeof(float));
}

static void norm_in_place(const Pass *pass, Norm norm, Rows x, int size) {
    run_norm(pass->model, (NormJob){norm, x, x, .rows = pass->rows, .size = size, .width = size});
}

static void run(const Block *block, Pass *pass, Rows x, Output output) {
    const LatentAttention *self = (const LatentAttention *)block;
    const Attention *a = &self->attention;
    Rows q_a = self->projected, key = part_of(&self->q_a_and_kv_a, self->projected, 1);
    run_projection(pass, &self->q_a_and_kv_a, self->projected, x);
    norm_in_place(pass, self->q_norm, q_a, self->q_rank);
    norm_in_place(pass, self->kv_norm, key, a->value_dim);
    run_matmul(pass->model, matmul_of(&self->q_b, self->q, q_a, pass->rows));
    run_by_heads(self, pass, self->k_b, self->queries, self->q);
    pool_run(pass->model->pool, copy_turned, self, pass->rows);

    AttentionJob job = {a, .q = self->queries, .k = key, .v = key, .scratch = self->scratch};
    job.out = job.q;
    run_rope_and_cache(pass, &job);
    drop_unread_rows(pass, self->queries, a->heads * a->head_dim);
    run_attention(pass, &job);
    run_by_heads(self, pass, self->v_b, self->values, self->queries);
    run_output(pass, &self->out, self->values, output);
}

static Linear *read_head_linears(Transformer *model, PyObject *fields, const char *name, int heads,
                                 int outputs, int inputs) {
    PyObject *tuple = field(fields, name);
    require(tuple && PyTuple_Check(tuple) && PyTuple_Size(tuple) == heads,
            "k_b and v_b must be tuples with a matrix for each head");
    Linear *linears = allocate(model, (size_t)heads * sizeof(Linear));
    for (int h = 0; h < heads && !PyErr_Occurred(); h++) {
        linears[h] = linear_from(model, PyTuple_GetItem(tuple, h), name, outputs, inputs);
        require(takes_same_input(model, &linears[h].weight, &linears->weight),
                "the heads' matrices must be alike in type");
    }
    return linears;
}

Block *read_latent_attention(Transformer *model, PyObject *fields) {
    LatentAttention *self = allocate(model, sizeof *self);
    if (!self) return NULL;
    self->block = (Block){take_scratch, run};
    int heads = int_field(fields, "heads", 1, MAX_HEADS), width = model->width;
    int q_rank = self->q_rank = multiple_field(fields, "q_rank", PANEL, MAX_SIZE);
    int kv_rank = multiple_field(fields, "kv_rank", PANEL, MAX_HEAD_DIM);
    int plain_dim = self->plain_dim = multiple_field(fields, "plain_dim", PANEL, MAX_HEAD_DIM);
    int value_dim = self->value_dim = multiple_field(fields, "value_dim", PANEL, MAX_HEAD_DIM);
    Attention *a = &self->attention;
    *a = (Attention){heads, 1, .value_dim = kv_rank, .causal = true};
    a->scale = float_field(fields, "scale");
    a->rope = read_rope(model, field(fields, "rope"), MAX_HEAD_DIM - kv_rank);
    if (!require(a->rope.pairs && a->rope.pairs % STRIP == 0,
                 "latent attention must have a multiple of 16 frequencies"))
        return NULL;
    a->rope.first = kv_rank;
    self->rope_dim = 2 * a->rope.pairs;
    a->head_dim = kv_rank + self->rope_dim;

    self->q_a_and_kv_a =
        read_projection(model, fields, "q_a_and_kv_a", 2, (int[]){q_rank, a->head_dim}, width);
    self->q_norm = read_rms_norm(model, fields, "q_norm", q_rank, REQUIRED);
    self->kv_norm = read_rms_norm(model, fields, "kv_norm", kv_rank, REQUIRED);
    self->q_b = read_linear(model, fields, "q_b", heads * (plain_dim + self->rope_dim), q_rank);
    self->k_b = read_head_linears(model, fields, "k_b", heads, kv_rank, plain_dim);
    self->v_b = read_head_linears(model, fields, "v_b", heads, value_dim, kv_rank);
    self->out = read_linear(model, fields, "o", width, heads * value_dim);
    read_cache(model, a, fields, a->head_dim, true);
    return &self->block;
}
