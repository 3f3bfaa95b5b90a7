#include "transformer.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A block of input rows stays in a core's L2 cache while the weights stream past it. */
enum { BLOCK_BYTES = 256 << 10 };

/* The state of one call of transformer_run. */
typedef struct {
    const Transformer *model;
    const Batch *batch;
    int rows;   /* fewer than the batch's once the last layer has dropped those that nobody reads */
    Rows input; /* the residual stream, or the narrow copy that its last norm made */
    const float *frequencies; /* the array that `scratch.rotations` was computed from */
} Pass;

static Rows allocate_rows(int rows, int columns, bool narrow) {
    /* An odd number of cache lines, so that the rows of a tile fall in different cache sets. */
    size_t stride = (size_t)(round_up(columns, PANEL) + STRIP);
    return (Rows){aligned_alloc(64, (size_t)rows * stride * sizeof(float)), stride, narrow};
}

bool transformer_open(Transformer *model) {
    int qkv = 0, attended = 0, head_dim = 0, group = 1, activated = 0;
    for (const Layer *layer = model->layers; layer < model->layers + model->num_layers; layer++) {
        if (layer->mixer.kind == ATTENTION) {
            const Attention *a = &layer->mixer.attention;
            qkv = max(qkv, (a->heads + 2 * a->kv_heads) * a->head_dim);
            attended = max(attended, a->heads * a->head_dim);
            head_dim = max(head_dim, a->head_dim);
            group = max(group, a->heads / a->kv_heads);
        }
        if (layer->ffn.kind == DENSE) activated = max(activated, layer->ffn.dense.size);
    }
    int rows = model->max_rows, widest = max(model->width, max(attended, activated));
    bool narrow = model->kernels->narrows && model->all_bf16;
    Scratch s = model->scratch = (Scratch){
        .normed = allocate_rows(rows, model->width, narrow),
        .qkv = allocate_rows(rows, qkv, false),
        .attended = allocate_rows(rows, attended, narrow),
        .activated = allocate_rows(rows, activated, narrow),
        .output = allocate_rows(rows, model->width, false),
        .converted = allocate_rows(round_up(rows, BLOCK_ROWS), widest, true),
        .rotations = allocate_rows(rows, head_dim, false),
        .scores = allocate_rows(model->threads * MAX_TILE_ROWS, model->max_context + PANEL, false),
        .row_info = calloc((size_t)rows, sizeof(RowInfo)),
        .tiles = calloc((size_t)rows * (size_t)group, sizeof(QueryTile)),
    };
    model->pool = pool_create(model->threads);
    return model->pool && s.normed.data && s.qkv.data && s.attended.data && s.activated.data &&
           s.output.data && s.converted.data && s.rotations.data && s.scores.data && s.row_info &&
           s.tiles;
}

void transformer_close(Transformer *model) {
    Scratch s = model->scratch;
    void *blocks[] = {s.normed.data, s.qkv.data,       s.attended.data,  s.activated.data,
                      s.output.data, s.converted.data, s.rotations.data, s.scores.data,
                      s.row_info,    s.tiles};
    for (size_t i = 0; i < sizeof blocks / sizeof *blocks; i++) free(blocks[i]);
    if (model->pool) pool_destroy(model->pool);
}

/* ---- Steps that every block uses ---- */

static void run_by_rows(const Transformer *model, Work *kernel, const void *job, int rows) {
    pool_run(model->pool, kernel, job, ceil_div(rows, ROWS_PER_ITEM));
}

static void run_norm(const Transformer *model, NormJob job) {
    job.size = model->hidden_size;
    job.width = model->width;
    run_by_rows(model, model->kernels->norm, &job, job.rows);
}

/* out = linear(x). A caller may change the epilogue before it runs the job. */
static Matmul matmul_of(const Linear *linear, Rows out, Rows x, int rows) {
    return (Matmul){out, x, &linear->weight, linear->bias, STORE, .scale = 1, .rows = rows};
}

/* Converts the input if the weights need that, cuts it into blocks of rows, and multiplies. */
static void run_matmul(const Transformer *model, Matmul job) {
    if (job.rows == 0) return;
    const Kernels *kernels = model->kernels;
    Type type = job.w->type;
    if (type == QUANTISED || type == I16 || (type == BF16 && kernels->narrows && !job.x.narrow)) {
        ConvertJob convert = {model->scratch.converted, job.x, job.w, job.rows};
        run_by_rows(model, kernels->convert, &convert, job.rows);
        job.x = convert.out;
    }
    int tile = type == QUANTISED ? BLOCK_ROWS : kernels->tile_rows;
    int tiles = ceil_div(job.rows, tile), row_bytes = job.w->inputs * (job.x.narrow ? 2 : 4);
    int blocks = ceil_div(tiles, max(4, BLOCK_BYTES / row_bytes / tile));
    job.block_rows = ceil_div(tiles, blocks) * tile;
    int items = ceil_div(job.rows, job.block_rows) * (job.w->outputs / PANEL);
    pool_run(model->pool, kernels->matmul, &job, items);
}

/* Moves the output rows to the front of the residual stream, and of `columns` columns of `mixed`.
 * In the last layer, a mixer calls this as soon as every row has updated its state. */
static void drop_unread_rows(Pass *pass, Rows mixed, int columns) {
    const Batch *batch = pass->batch;
    if (!batch->output_rows) return;
    RowInfo *info = pass->model->scratch.row_info;
    size_t hidden_bytes = (size_t)pass->model->width * sizeof(float);
    for (int kept = 0; kept < batch->outputs; kept++) {
        int row = batch->output_rows[kept];
        memmove(row_at(batch->hidden, kept), row_at(batch->hidden, row), hidden_bytes);
        memmove(row_at(mixed, kept), row_at(mixed, row), (size_t)columns * sizeof(float));
        info[kept] = info[row];
    }
    pass->rows = batch->outputs;
}

/* ---- The blocks. Each returns its output projection unrun, so that the caller can fuse the
 * residual sum into it. ---- */

/* The cosines and sines of each row's position. Successive layers share them if they share one
 * array of frequencies. */
static void fill_rotations(Pass *pass, const Attention *attention) {
    const Scratch *s = &pass->model->scratch;
    if (!attention->frequencies || attention->frequencies == pass->frequencies) return;
    pass->frequencies = attention->frequencies;
    for (int row = 0, pairs = attention->head_dim / 2; row < pass->rows; row++) {
        float *rotation = row_at(s->rotations, row);
        for (int d = 0; d < pairs; d++) {
            float angle = (float)s->row_info[row].position * attention->frequencies[d];
            rotation[d] = cosf(angle);
            rotation[pairs + d] = sinf(angle);
        }
    }
}

/* Cuts each sequence's queries under one KV head into tiles, and returns their number. */
static int cut_query_tiles(const Pass *pass, int group) {
    const Scratch *s = &pass->model->scratch;
    int tiles = 0, query = 0;
    for (int row = 1; row <= pass->rows; row++) {
        if (row < pass->rows && s->row_info[row].sequence == s->row_info[row - 1].sequence)
            continue;
        while (query < row * group) {
            int count = min(pass->model->kernels->tile_rows, row * group - query);
            s->tiles[tiles++] = (QueryTile){query, count};
            query += count;
        }
    }
    return tiles;
}

static Matmul run_attention(Pass *pass, const Attention *a, Rows x, bool is_last) {
    const Transformer *model = pass->model;
    const Scratch *s = &model->scratch;
    PageTable pages = a->window ? pass->batch->window_pages : pass->batch->pages;

    /* The parts run in order, since one's padding spills into the columns of the next. */
    Rows columns = s->qkv;
    for (int part = 0; part < 3 && a->qkv[part].weight.data; part++) {
        run_matmul(model, matmul_of(&a->qkv[part], columns, x, pass->rows));
        columns.data += (part ? a->kv_heads : a->heads) * a->head_dim;
    }
    fill_rotations(pass, a);
    AttentionJob job = {a,           s->attended, s->qkv,   s->rotations, s->scores,
                        s->row_info, pages,       s->tiles, pass->rows};
    run_by_rows(model, model->kernels->rope_and_cache, &job, pass->rows);
    if (is_last) drop_unread_rows(pass, s->qkv, a->heads * a->head_dim);
    job.num_tiles = cut_query_tiles(pass, a->heads / a->kv_heads);
    pool_run(model->pool, model->kernels->attend, &job, job.num_tiles * a->kv_heads);
    return matmul_of(&a->out, s->output, s->attended, pass->rows);
}

static Matmul run_dense(const Pass *pass, const Dense *dense, Rows x) {
    const Scratch *s = &pass->model->scratch;
    Matmul up = matmul_of(&dense->up, s->activated, x, pass->rows);
    up.epilogue = dense->gated ? GATE : ACTIVATE;
    up.activation = dense->activation;
    run_matmul(pass->model, up);
    return matmul_of(&dense->down, s->output, s->activated, pass->rows);
}

/* ---- The block loop ---- */

/* Normalises the residual stream in place, if there is a norm. */
static void normalise_residual(Pass *pass, Norm norm) {
    Rows hidden = pass->input = pass->batch->hidden, copy = pass->model->scratch.normed;
    if (norm.kind == NO_NORM) return;
    run_norm(pass->model, (NormJob){norm, hidden, hidden, .copy = copy, .rows = pass->rows});
    if (copy.narrow) pass->input = copy;
}

/* Returns a block's input. */
static Rows begin_branch(const Pass *pass, const Branch *branch) {
    if (branch->before.kind == NO_NORM) return pass->input;
    Rows normed = pass->model->scratch.normed, hidden = pass->batch->hidden;
    run_norm(pass->model, (NormJob){branch->before, normed, hidden, .rows = pass->rows});
    return normed;
}

/* Runs a block's output projection, and adds the result to the residual stream. */
static void end_branch(Pass *pass, const Branch *branch, Matmul output) {
    const Transformer *model = pass->model;
    Rows hidden = pass->batch->hidden;
    if (branch->after.kind == NO_NORM) {
        output.out = hidden;
        output.epilogue = ADD;
        output.scale = branch->scale;
        run_matmul(model, output);
    } else {
        run_matmul(model, output);
        run_norm(model, (NormJob){branch->after, hidden, output.out, .add = true,
                                  .scale = branch->scale, .rows = pass->rows});
    }
    normalise_residual(pass, branch->after_sum);
}

static void run_mixer(Pass *pass, const Mixer *mixer, bool is_last) {
    Rows x = begin_branch(pass, &mixer->branch);
    switch (mixer->kind) {
    case ATTENTION:
        end_branch(pass, &mixer->branch, run_attention(pass, &mixer->attention, x, is_last));
        break;
    }
}

static void run_feed_forward(Pass *pass, const FeedForward *ffn) {
    Rows x = begin_branch(pass, &ffn->branch);
    switch (ffn->kind) {
    case DENSE:
        end_branch(pass, &ffn->branch, run_dense(pass, &ffn->dense, x));
        break;
    }
}

static bool should_pause(const Batch *batch) {
    return batch->pause_word &&
           __atomic_load_n(batch->pause_word, __ATOMIC_RELAXED) < batch->pause_below;
}

int transformer_run(const Transformer *model, const Batch *batch, int first, int end) {
    pool_wake(model->pool);
    RowInfo *info = model->scratch.row_info;
    for (int s = 0; s < batch->sequences; s++) {
        int last = batch->starts[s] + batch->counts[s] - 1;
        for (int position = batch->starts[s]; position <= last; position++)
            *info++ = (RowInfo){s, position, last};
    }

    Pass pass = {model, batch, batch->rows, batch->hidden};
    int index = first;
    for (; index < end && !should_pause(batch); index++) {
        if (index == 0) normalise_residual(&pass, model->embedding_norm);
        run_mixer(&pass, &model->layers[index].mixer, index == model->num_layers - 1);
        run_feed_forward(&pass, &model->layers[index].ffn);
    }
    pool_sleep(model->pool);
    return index;
}

void transformer_logits(const Transformer *model, Rows logits, Rows hidden, int rows) {
    Rows normed = model->scratch.normed;
    pool_wake(model->pool);
    run_norm(model, (NormJob){model->final_norm, normed, hidden, .rows = rows});
    Matmul head = matmul_of(&model->head, logits, normed, rows);
    head.scale = model->logit_scale;
    run_matmul(model, head);
    pool_sleep(model->pool);
}

void transformer_sample(const Transformer *model, const SampleJob *job, int rows) {
    if (rows > 1) pool_wake(model->pool);
    pool_run(model->pool, model->kernels->sample, job, rows);
    pool_sleep(model->pool);
}
