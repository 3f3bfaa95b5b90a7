/* A feed-forward network that every row runs. */
#include "dense.h"

Network read_network(Transformer *model, PyObject *fields) {
    static const char *const activations[] = {"silu", "gelu_tanh", "gelu", "clamped_swiglu", NULL};
    Network network = {
        .size = round_up(int_field(fields, "intermediate_size", 1, MAX_SIZE), STRIP),
        .activation = choice_field(fields, "activation", activations),
    };
    int size = network.size, width = model->width;
    if (bool_field(fields, "gated"))
        network.gating = optional_field(fields, "gate") ? SEPARATE : INTERLEAVED;
    if (network.activation == CLAMPED_SWIGLU) {
        require(network.gating != UNGATED, "clamped_swiglu needs a gate");
        network.alpha = float_field(fields, "alpha");
        network.limit = float_field(fields, "limit");
    }
    if (network.gating == SEPARATE) network.gate = read_linear(model, fields, "gate", size, width);
    int outputs = network.gating == INTERLEAVED ? 2 * size : size;
    network.up = read_linear(model, fields, "up", outputs, width);
    network.down = read_linear(model, fields, "down", width, size);
    return network;
}

Matmul network_matmul(const Network *network, NetworkMatmul which, Rows out, Rows x, int rows) {
    if (which == GATE_MATMUL) return matmul_of(&network->gate, out, x, rows);
    if (which == DOWN_MATMUL) return matmul_of(&network->down, out, x, rows);
    Matmul up = matmul_of(&network->up, out, x, rows);
    up.epilogue = network->gating == UNGATED ? ACTIVATE : network->gating == SEPARATE ? JOIN : GATE;
    up.activation = network->activation;
    up.alpha = network->alpha;
    up.limit = network->limit;
    return up;
}

Rows take_activated(const Network *network, Arena *arena, int rows) {
    return take_rows(arena, rows, network->size, arena->narrow && network->gating != SEPARATE);
}

typedef struct {
    Block block;
    Network network;
    Rows activated;
} Dense;

static void take_scratch(Block *block, Arena *arena) {
    Dense *self = (Dense *)block;
    self->activated = take_activated(&self->network, arena, arena->max_rows);
}

static void run(const Block *block, Pass *pass, Rows x, Output output) {
    const Dense *self = (const Dense *)block;
    const Network *network = &self->network;
    Rows activated = self->activated;
    if (network->gating == SEPARATE)
        run_matmul(pass->model, network_matmul(network, GATE_MATMUL, activated, x, pass->rows));
    run_matmul(pass->model, network_matmul(network, UP_MATMUL, activated, x, pass->rows));
    run_output(pass, &network->down, activated, output);
}

Block *read_dense(Transformer *model, PyObject *fields) {
    Dense *self = allocate(model, sizeof *self);
    if (!self) return NULL;
    *self = (Dense){{take_scratch, run}, read_network(model, fields)};
    return &self->block;
}
