/* Builds a Transformer from the dicts that Python packs. */
#include "block.h"

#include <stdlib.h>

enum { MAX_ROWS = 1 << 14, MAX_THREADS = 1024 };

static const struct {
    const char *kind;
    BlockReader *read;
} BLOCKS[] = {
    {"attention", read_attention},
    {"delta_rule", read_delta_rule},
    {"short_conv", read_short_conv},
    {"dense", read_dense},
    {"experts", read_experts},
    {"dense_and_experts", read_dense_and_experts},
};

static Block *read_block(Transformer *model, PyObject *fields) {
    PyObject *kind = field(fields, "kind");
    if (!kind) return NULL;
    for (size_t i = 0; i < sizeof BLOCKS / sizeof *BLOCKS && PyUnicode_Check(kind); i++)
        if (PyUnicode_CompareWithASCIIString(kind, BLOCKS[i].kind) == 0)
            return BLOCKS[i].read(model, fields);
    PyErr_Format(PyExc_ValueError, "the kernels have no kind %R", kind);
    return NULL;
}

static Branch read_branch(Transformer *model, PyObject *fields) {
    int width = model->width;
    return (Branch){
        .block = read_block(model, fields),
        .before = read_norm(model, fields, "before", width),
        .after = read_norm(model, fields, "after", width),
        .after_sum = read_norm(model, fields, "after_sum", width),
        .scale = float_field(fields, "residual_scale"),
    };
}

/* Returns the scratch's size. While it has no memory, that is all that this does. */
static size_t take_scratch(Transformer *model) {
    Scratch *s = &model->scratch;
    int rows = model->max_rows;
    Arena shared = {s->memory,      0,
                    rows,           model->max_context,
                    model->threads, model->kernels->narrows && model->all_bf16};
    s->normed = take_rows(&shared, rows, model->width, shared.narrow);
    s->output = take_rows(&shared, rows, model->width, false);
    s->converted = take_rows(&shared, round_up(rows, BLOCK_ROWS), model->widest_input, true);
    s->rotations = take_rows(&shared, rows, model->widest_rotation, false);
    s->row_info = take_bytes(&shared, (size_t)rows * sizeof(RowInfo));

    size_t size = shared.used;
    for (const Layer *layer = model->layers; layer < model->layers + model->num_layers; layer++) {
        Block *blocks[] = {layer->mixer.block, layer->ffn.block};
        for (size_t i = 0; i < sizeof blocks / sizeof *blocks; i++) {
            Arena arena = shared;
            blocks[i]->take_scratch(blocks[i], &arena);
            size = arena.used > size ? arena.used : size;
        }
    }
    return size;
}

bool transformer_open(Transformer *model, PyObject *fields) {
    model->threads = int_field(fields, "threads", 1, MAX_THREADS);
    model->max_rows = int_field(fields, "max_rows", 1, MAX_ROWS);
    model->max_context = int_field(fields, "max_context", 1, MAX_CONTEXT);
    model->hidden_size = int_field(fields, "hidden_size", 1, MAX_SIZE);
    int width = model->width = round_up(model->hidden_size, PANEL);
    model->all_bf16 = true;
    PyObject *layers = field(fields, "layers"), *head = field(fields, "head");
    if (!require(layers && PyTuple_Check(layers) && within(PyTuple_Size(layers), 1, MAX_SIZE),
                 "layers must be a tuple with a layer or more"))
        return false;

    model->embedding_norm = read_norm(model, fields, "embedding_norm", width);
    if (head != Py_None) {
        model->final_norm = read_norm(model, head, "norm", width);
        require(model->final_norm.kind != NO_NORM, "a head must have a norm");
        model->head = read_linear(model, head, "head", ANY, width);
        model->logit_scale = float_field(head, "scale");
    }
    model->num_layers = (int)PyTuple_Size(layers);
    model->layers = allocate(model, (size_t)model->num_layers * sizeof(Layer));
    for (int i = 0; i < model->num_layers && !PyErr_Occurred(); i++) {
        PyObject *layer = PyTuple_GetItem(layers, i);
        model->layers[i].mixer = read_branch(model, field(layer, "mixer"));
        model->layers[i].ffn = read_branch(model, field(layer, "ffn"));
    }
    if (PyErr_Occurred()) return false;
    model->scratch.memory = aligned_alloc(64, take_scratch(model));
    model->pool = pool_create(model->threads);
    if (!model->scratch.memory || !model->pool) return PyErr_NoMemory();
    take_scratch(model);
    return true;
}

void transformer_close(Transformer *model) {
    if (model->pool) pool_destroy(model->pool);
    free(model->scratch.memory);
    release_buffers(&model->buffers);
}
