/* Gated DeltaNet. */
#include "convolution.h"

enum { MAX_DELTA_HEADS = 256, MAX_DELTA_DIM = 512 };

typedef struct {
    Block block;
    DeltaRule rule;
    Projection inputs; /* qkv, gate, beta and alpha */
    Linear out;
    Rows projected, mixed, gated, tiles;
} DeltaRuleBlock;

static void take_scratch(Block *block, Arena *arena) {
    DeltaRuleBlock *self = (DeltaRuleBlock *)block;
    const DeltaRule *d = &self->rule;
    int rows = arena->max_rows, values = d->value_heads * d->value_dim;
    self->projected = take_rows(arena, rows, self->inputs.width, false);
    self->mixed = take_rows(arena, rows, values, false);
    self->gated = take_rows(arena, rows, values, arena->narrow);
    self->tiles =
        take_rows(arena, arena->threads * DELTA_TILE_ROWS, 2 * d->key_dim + d->value_dim, false);
}

/* Into how many parts to cut each head, so that no item is more than half of a thread's share. Each
 * part convolves the head's queries and keys again, so fewer parts are less work. */
static int count_parts(const Pass *pass, const DeltaRule *d) {
    int longest = 0, parts = 1;
    for (int s = 0; s < pass->batch->sequences; s++) longest = max(longest, pass->batch->counts[s]);
    while (d->value_dim % (2 * parts * PANEL) == 0 &&
           pass->rows * d->value_heads * parts < 2 * pass->model->threads * longest)
        parts *= 2;
    return parts;
}

static void run(const Block *block, Pass *pass, Rows x, Output output) {
    const DeltaRuleBlock *self = (const DeltaRuleBlock *)block;
    const DeltaRule *d = &self->rule;
    const Transformer *model = pass->model;
    run_projection(pass, &self->inputs, self->projected, x);
    DeltaRuleJob job = {
        .block = d,
        .out = self->gated,
        .mixed = self->mixed,
        .qkv = part_of(&self->inputs, self->projected, 0),
        .gate = part_of(&self->inputs, self->projected, 1),
        .beta = part_of(&self->inputs, self->projected, 2),
        .alpha = part_of(&self->inputs, self->projected, 3),
        .tiles = self->tiles,
        .slots = slots_of(pass->batch),
        .rows = pass->rows,
        .parts = count_parts(pass, d),
    };
    int items = pass->batch->sequences * d->value_heads * job.parts;
    pool_run(model->pool, model->kernels->delta_rule, &job, items);
    run_by_rows(model, model->kernels->gated_norm, &job, pass->rows);
    drop_unread_rows(pass, self->gated, d->value_heads * d->value_dim);
    run_output(pass, &self->out, self->gated, output);
}

Block *read_delta_rule(Transformer *model, PyObject *fields) {
    DeltaRuleBlock *self = allocate(model, sizeof *self);
    if (!self) return NULL;
    self->block = (Block){take_scratch, run};
    DeltaRule *d = &self->rule;
    d->key_heads = int_field(fields, "key_heads", 1, MAX_DELTA_HEADS);
    d->value_heads = int_field(fields, "value_heads", 1, MAX_DELTA_HEADS);
    d->key_dim = int_field(fields, "key_dim", STRIP, MAX_DELTA_DIM);
    d->value_dim = int_field(fields, "value_dim", STRIP, MAX_DELTA_DIM);
    d->tiled_heads = int_field(fields, "tiled_heads", false, true);
    d->sigmoid_gate =
        choice_field(fields, "gate_activation", (const char *[]){"silu", "sigmoid", NULL});
    require(d->key_heads && d->value_heads % d->key_heads == 0,
            "value_heads must be a multiple of key_heads");
    require(d->key_dim % STRIP == 0 && d->value_dim % STRIP == 0,
            "key_dim and value_dim must be multiples of 16");

    int width = model->width, heads = d->value_heads, values = heads * d->value_dim;
    int channels = 2 * d->key_heads * d->key_dim + values;
    self->inputs = read_projection(model, field(fields, "inputs"), "inputs", 4,
                                   (int[]){channels, values, heads, heads}, width);
    self->out = read_linear(model, field(fields, "o"), "o", width, values);
    d->decay_rate =
        borrow_vector(&model->buffers, field(fields, "decay_rate"), "decay_rate", heads, false);
    d->dt_bias = borrow_vector(&model->buffers, field(fields, "dt_bias"), "dt_bias", heads, false);
    d->norm = read_norm(model, fields, "norm", d->value_dim);
    require(d->norm.kind == RMS_NORM, "a delta rule's norm must be an RMS norm");
    d->conv = read_convolution(model, field(fields, "conv"), channels, values * d->key_dim);
    if (PyErr_Occurred()) return NULL;
    d->matrices = columns_from(d->conv.history, history_length(&d->conv) * channels);
    return &self->block;
}
