/* A short convolution between two gates. */
#include "convolution.h"

typedef struct {
    Block block;
    Convolution conv;
    Linear bcu; /* gives the input gate, the output gate and the input, side by side */
    Linear out;
    Rows projected, mixed;
} ShortConv;

static void take_scratch(Block *block, Arena *arena) {
    ShortConv *self = (ShortConv *)block;
    self->projected = take_rows(arena, arena->max_rows, self->bcu.weight.outputs, false);
    self->mixed = take_rows(arena, arena->max_rows, self->conv.channels, arena->narrow);
}

static void run(const Block *block, Pass *pass, Rows x, Output output) {
    const ShortConv *self = (const ShortConv *)block;
    int channels = self->conv.channels;
    run_matmul(pass->model, matmul_of(&self->bcu, self->projected, x, pass->rows));
    ConvolutionJob job = {
        .conv = &self->conv,
        .out = self->mixed,
        .input_gate = self->projected,
        .output_gate = columns_from(self->projected, channels),
        .x = columns_from(self->projected, 2 * channels),
    };
    run_convolution(pass, job);
    drop_unread_rows(pass, self->mixed, channels);
    run_output(pass, &self->out, self->mixed, output);
}

Block *read_short_conv(Transformer *model, PyObject *fields) {
    ShortConv *self = allocate(model, sizeof *self);
    if (!self) return NULL;
    self->block = (Block){take_scratch, run};
    int width = model->width, channels = multiple_field(fields, "channels", STRIP, MAX_SIZE);
    self->conv = read_convolution(model, field(fields, "conv"), channels, 0);
    self->bcu = read_linear(model, fields, "bcu", 3 * channels, width);
    self->out = read_linear(model, fields, "o", width, channels);
    return &self->block;
}
