/* Several residual streams: their mix, hyper-connections, and the n-gram embeddings' block. */
#include "convolution.h"

/* The columns of a row's streams together. */
static int all_streams(const Transformer *model) { return model->streams * model->width; }

/* Norms each stream of `x` with its own weights. */
static void norm_streams(const Pass *pass, Norm norm, Rows out, Rows x) {
    const Transformer *model = pass->model;
    NormJob job = {norm, out, x, .rows = pass->rows, .size = model->width, .width = model->width};
    run_grouped_norm(model, job, model->streams, GAIN_PER_GROUP);
}

static void run_on_streams(const Pass *pass, Work *kernel, Rows streams, Rows gates, Rows x) {
    const Transformer *model = pass->model;
    StreamsJob job = {streams, gates, x, pass->rows, model->streams, model->width};
    run_by_rows(model, kernel, &job, pass->rows);
}

static Norm read_streams_norm(Transformer *model, PyObject *fields, const char *name) {
    require(model->hidden_size == model->width,
            "with several streams, hidden_size must be a multiple of 32");
    return read_rms_norm(model, fields, name, all_streams(model), REQUIRED);
}

/* ---- The mix of the streams, alone or as a hyper-connection's first half ---- */

enum { DOWN, INJECT };

typedef struct {
    Block block;
    Block *branch; /* what a hyper-connection runs on the mix, or NULL */
    int rank;      /* padded to a multiple of STRIP */
    Norm norm;
    Projection inputs; /* DOWN, and in a hyper-connection INJECT */
    Linear up;
    Rows projected, normed, gates;
} StreamMix;

static void take_mix_scratch(Block *block, Arena *arena) {
    StreamMix *self = (StreamMix *)block;
    self->projected = take_rows(arena, arena->max_rows, self->inputs.width, false);
    Arena branch = *arena; /* the other rows are not needed once the branch starts */
    self->normed = take_rows(arena, arena->max_rows, self->up.weight.outputs, false);
    self->gates = take_rows(arena, arena->max_rows, self->up.weight.outputs, false);
    if (self->branch) self->branch->take_scratch(self->branch, &branch);
    cover(arena, branch);
}

static void run_mix(const Block *block, Pass *pass, Rows streams, Output output) {
    const StreamMix *self = (const StreamMix *)block;
    const Transformer *model = pass->model;
    norm_streams(pass, self->norm, self->normed, streams);
    run_projection(pass, &self->inputs, self->projected, self->normed);
    Rows low = part_of(&self->inputs, self->projected, DOWN);
    float share = 1.0f / (float)model->streams;
    run_elementwise(model, (ElementwiseJob){SCALED_SILU, low, pass->rows, self->rank, share});
    run_matmul(model, matmul_of(&self->up, self->gates, low, pass->rows));
    run_on_streams(pass, model->kernels->mix_streams, self->normed, self->gates, output.rows);
}

static void run_hyper_connection(const Block *block, Pass *pass, Rows x, Output unused) {
    const StreamMix *self = (const StreamMix *)block;
    const Transformer *model = pass->model;
    const Batch *batch = pass->batch;
    Rows mix = model->scratch.normed, y = model->scratch.output;
    Rows gates = part_of(&self->inputs, self->projected, INJECT);
    int rows = pass->rows;
    run_mix(block, pass, batch->hidden, (Output){mix});
    self->branch->run(self->branch, pass, mix, (Output){y, false, 1});
    if (pass->rows < rows) keep_output_rows(batch, gates, model->streams);
    run_on_streams(pass, model->kernels->inject, batch->hidden, gates, y);
}

Block *read_stream_mix(Transformer *model, PyObject *fields, Block *branch) {
    StreamMix *self = allocate(model, sizeof *self);
    if (!self) return NULL;
    self->block = (Block){take_mix_scratch, branch ? run_hyper_connection : run_mix};
    self->branch = branch;
    self->rank = round_up(int_field(fields, "rank", 1, MAX_SIZE), STRIP);
    self->norm = read_streams_norm(model, fields, "norm");
    self->inputs = read_projection(model, fields, "inputs", branch ? 2 : 1,
                                   (int[]){self->rank, model->streams}, all_streams(model));
    self->up = read_linear(model, fields, "up", all_streams(model), self->rank);
    return &self->block;
}

/* ---- N-gram embeddings ---- */

enum { KEY, VALUE };

typedef struct {
    Block block;
    Rows embeddings; /* (max_rows, their size) Python fills it just before the layer runs */
    Projection inputs;
    Norm key_norm, query_norm, conv_norm;
    Convolution conv;
    Rows projected, gated;
} NgramInput;

static void take_ngram_scratch(Block *block, Arena *arena) {
    NgramInput *self = (NgramInput *)block;
    self->projected = take_rows(arena, arena->max_rows, self->inputs.width, false);
    self->gated = take_rows(arena, arena->max_rows, self->conv.channels, false);
}

static void add_to_streams(const Pass *pass, Rows y) {
    ElementwiseJob job = {SUM, pass->batch->hidden, pass->rows, all_streams(pass->model), .y = y};
    run_elementwise(pass->model, job);
}

static void run_ngrams(const Block *block, Pass *pass, Rows x, Output unused) {
    const NgramInput *self = (const NgramInput *)block;
    Rows keys = part_of(&self->inputs, self->projected, KEY), gated = self->gated;
    Rows value = part_of(&self->inputs, self->projected, VALUE);
    run_projection(pass, &self->inputs, self->projected, self->embeddings);
    norm_streams(pass, self->key_norm, keys, keys);
    norm_streams(pass, self->query_norm, gated, pass->batch->hidden);
    run_on_streams(pass, pass->model->kernels->gate_by_match, gated, keys, value);
    add_to_streams(pass, gated);

    Rows convolved = keys;
    norm_streams(pass, self->conv_norm, gated, gated);
    run_convolution(pass, (ConvolutionJob){
                              .conv = &self->conv, .out = convolved, .x = gated, .has_silu = true});
    add_to_streams(pass, convolved);
}

Block *read_ngrams(Transformer *model, PyObject *fields) {
    NgramInput *self = allocate(model, sizeof *self);
    if (!self) return NULL;
    self->block = (Block){take_ngram_scratch, run_ngrams};
    int size = round_up(int_field(fields, "size", 1, MAX_SIZE), STRIP), rows = model->max_rows;
    self->embeddings =
        borrow_rows(&model->buffers, field(fields, "embeddings"), "embeddings", &rows, size);
    self->inputs = read_projection(model, fields, "inputs", 2,
                                   (int[]){all_streams(model), model->width}, size);
    self->key_norm = read_streams_norm(model, fields, "key_norm");
    self->query_norm = read_streams_norm(model, fields, "query_norm");
    self->conv_norm = read_streams_norm(model, fields, "conv_norm");
    self->conv = read_convolution(model, field(fields, "conv"), all_streams(model), 0);
    return &self->block;
}
