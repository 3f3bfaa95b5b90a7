/* A feed-forward network that every row runs. */
#include "../block.h"

typedef struct {
    Block block;
    int size; /* of the intermediate rows, padded to a multiple of STRIP */
    Activation activation;
    bool gated; /* if so, each panel of `up` is a strip of the gate and a strip of the up matrix */
    Linear up, down;
    Rows activated;
} Dense;

static void take_scratch(Block *block, Arena *arena) {
    Dense *self = (Dense *)block;
    self->activated = take_rows(arena, arena->max_rows, self->size, arena->narrow);
}

static void run(const Block *block, Pass *pass, Rows x, Output output) {
    const Dense *self = (const Dense *)block;
    Matmul up = matmul_of(&self->up, self->activated, x, pass->rows);
    up.epilogue = self->gated ? GATE : ACTIVATE;
    up.activation = self->activation;
    run_matmul(pass->model, up);
    run_output(pass, &self->down, self->activated, output);
}

Block *read_dense(Transformer *model, PyObject *fields) {
    Dense *self = allocate(model, sizeof *self);
    if (!self) return NULL;
    self->block = (Block){take_scratch, run};
    int width = model->width;
    int size = self->size = round_up(int_field(fields, "intermediate_size", 1, MAX_SIZE), STRIP);
    self->activation =
        choice_field(fields, "activation", (const char *[]){"silu", "gelu_tanh", "gelu", NULL});
    self->gated = int_field(fields, "gated", false, true);
    self->up = read_linear(model, field(fields, "up"), "up", self->gated ? 2 * size : size, width);
    self->down = read_linear(model, field(fields, "down"), "down", width, size);
    return &self->block;
}
