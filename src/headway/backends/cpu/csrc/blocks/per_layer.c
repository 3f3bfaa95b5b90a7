/* Per-layer embeddings. A row's vectors lie in `hidden`, after its residual stream, so that they
 * stay with it through pauses and stages. */
#include "../block.h"

#include <math.h>

static Rows vectors_of(const Pass *pass) {
    return columns_from(pass->batch->hidden, pass->model->streams * pass->model->width);
}

/* Reads the size of each vector, and checks that a row has room for `count` of them. */
static int read_size(const Transformer *model, PyObject *fields, int count) {
    int size = multiple_field(fields, "size", STRIP, MAX_SIZE);
    bool fits = (long long)count * size <= model->columns - model->streams * model->width;
    return require(fits, "the per-layer vectors must lie within per_layer_values") ? size : 0;
}

/* ---- Before the first layer: adds the projection's term to the table's rows ---- */

typedef struct {
    Block block;
    int layers, size;
    Linear projection;
    Norm norm;
    Rows projected;
} PerLayerEmbedding;

static void take_embedding_scratch(Block *block, Arena *arena) {
    PerLayerEmbedding *self = (PerLayerEmbedding *)block;
    self->projected = take_rows(arena, arena->max_rows, self->layers * self->size, false);
}

static void run_embedding(const Block *block, Pass *pass, Rows x, Output unused) {
    const PerLayerEmbedding *self = (const PerLayerEmbedding *)block;
    Matmul projection = matmul_of(&self->projection, self->projected, x, pass->rows);
    projection.scale = 1 / sqrtf((float)pass->model->hidden_size);
    run_matmul(pass->model, projection);
    /* Python has put the table's rows there, already scaled. */
    NormJob norm = {self->norm, vectors_of(pass), self->projected, .add = true, .rows = pass->rows};
    norm.scale = sqrtf(.5);
    norm.size = norm.width = self->size;
    run_grouped_norm(pass->model, norm, self->layers, SHARED_GAIN);
}

Block *read_per_layer_embedding(Transformer *model, PyObject *fields) {
    PerLayerEmbedding *self = allocate(model, sizeof *self);
    if (!self) return NULL;
    self->block = (Block){take_embedding_scratch, run_embedding};
    self->layers = int_field(fields, "layers", 1, MAX_SIZE);
    self->size = read_size(model, fields, self->layers);
    self->projection =
        read_linear(model, fields, "projection", self->layers * self->size, model->width);
    self->norm = read_rms_norm(model, fields, "norm", self->size, REQUIRED);
    return &self->block;
}

/* ---- In each layer ---- */

typedef struct {
    Block block;
    int index, size;
    Activation activation;
    Linear gate, out;
    Rows gated;
} PerLayerInput;

static void take_input_scratch(Block *block, Arena *arena) {
    PerLayerInput *self = (PerLayerInput *)block;
    self->gated = take_rows(arena, arena->max_rows, self->size, false);
}

static void run_input(const Block *block, Pass *pass, Rows x, Output output) {
    const PerLayerInput *self = (const PerLayerInput *)block;
    Matmul gate = matmul_of(&self->gate, self->gated, x, pass->rows);
    gate.epilogue = ACTIVATE;
    gate.activation = self->activation;
    run_matmul(pass->model, gate);
    Rows vector = columns_from(vectors_of(pass), self->index * self->size);
    run_elementwise(pass->model,
                    (ElementwiseJob){MULTIPLY, self->gated, pass->rows, self->size, .y = vector});
    run_output(pass, &self->out, self->gated, output);
}

Block *read_per_layer_input(Transformer *model, PyObject *fields) {
    PerLayerInput *self = allocate(model, sizeof *self);
    if (!self) return NULL;
    self->block = (Block){take_input_scratch, run_input};
    self->index = int_field(fields, "index", 0, MAX_SIZE);
    self->size = read_size(model, fields, self->index + 1);
    self->activation =
        choice_field(fields, "activation", (const char *[]){"silu", "gelu_tanh", "gelu", NULL});
    self->gate = read_linear(model, fields, "gate", self->size, model->width);
    self->out = read_linear(model, fields, "out", model->width, self->size);
    return &self->block;
}
