/* Gated DeltaNet. */
#include "convolution.h"

enum { MAX_DELTA_HEADS = 256, MAX_DELTA_DIM = 512 };

enum { QKV, GATE_INPUT, BETA, ALPHA, NUM_INPUTS };

typedef struct {
    Block block;
    DeltaRule rule;
    Projection inputs;
    Linear out;
    Rows projected;    /* (max_rows, inputs.width) */
    Rows mixed, gated; /* (max_rows, value_heads * value_dim) before and after the gated norm */
    Rows tiles;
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
        .rule = d,
        .out = self->gated,
        .mixed = self->mixed,
        .qkv = part_of(&self->inputs, self->projected, QKV),
        .gate = part_of(&self->inputs, self->projected, GATE_INPUT),
        .beta = part_of(&self->inputs, self->projected, BETA),
        .alpha = part_of(&self->inputs, self->projected, ALPHA),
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
    d->key_dim = multiple_field(fields, "key_dim", STRIP, MAX_DELTA_DIM);
    d->value_dim = multiple_field(fields, "value_dim", STRIP, MAX_DELTA_DIM);
    d->tiled_heads = bool_field(fields, "tiled_heads");
    d->sigmoid_gate =
        choice_field(fields, "gate_activation", (const char *[]){"silu", "sigmoid", NULL});
    require(d->key_heads && d->value_heads % d->key_heads == 0,
            "value_heads must be a multiple of key_heads");

    int width = model->width, heads = d->value_heads, values = heads * d->value_dim;
    int channels = 2 * d->key_heads * d->key_dim + values;
    self->inputs = read_projection(model, fields, "inputs", NUM_INPUTS,
                                   (int[]){channels, values, heads, heads}, width);
    self->out = read_linear(model, fields, "o", width, values);
    d->decay_rate = read_vector(model, fields, "decay_rate", heads, REQUIRED);
    d->dt_bias = read_vector(model, fields, "dt_bias", heads, REQUIRED);
    d->norm = read_rms_norm(model, fields, "norm", d->value_dim, REQUIRED);
    d->conv = read_convolution(model, field(fields, "conv"), channels, values * d->key_dim);
    if (PyErr_Occurred()) return NULL;
    d->matrices = columns_from(d->conv.history, history_length(&d->conv) * channels);
    return &self->block;
}
