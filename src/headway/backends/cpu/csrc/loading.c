/* Builds a Transformer from the dicts that Python packs. */
#include "block.h"

#include <stdlib.h>

enum { MAX_ROWS = 1 << 14, MAX_STREAMS = 16 };

static const struct {
    const char *kind;
    BlockReader *read;
} BLOCKS[] = {
    {"attention", read_attention},
    {"latent_attention", read_latent_attention},
    {"delta_rule", read_delta_rule},
    {"short_conv", read_short_conv},
    {"dense", read_dense},
    {"experts", read_experts},
    {"dense_and_experts", read_dense_and_experts},
    {"per_layer_input", read_per_layer_input},
    {"ngrams", read_ngrams},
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
    Block *block = read_block(model, fields);
    PyObject *hyper = optional_field(fields, "hyper");
    return (Branch){
        .block = hyper ? read_stream_mix(model, hyper, block) : block,
        .before = read_norm(model, fields, "before", width),
        .after = read_norm(model, fields, "after", width),
        .after_sum = read_norm(model, fields, "after_sum", width),
        .scale = float_field(fields, "residual_scale"),
    };
}

static Layer read_layer(Transformer *model, PyObject *fields) {
    PyObject *branches[MAX_BRANCHES] = {optional_field(fields, "ngrams"), field(fields, "mixer"),
                                        field(fields, "ffn"),
                                        optional_field(fields, "per_layer_input")};
    Layer layer = {.output_scale = 1};
    for (int i = 0; i < MAX_BRANCHES; i++)
        if (branches[i]) layer.branches[layer.count++] = read_branch(model, branches[i]);
    if (optional_field(fields, "output_scale"))
        layer.output_scale = float_field(fields, "output_scale");
    return layer;
}

static void read_head(Transformer *model, PyObject *fields) {
    PyObject *mix = optional_field(fields, "mix");
    if (mix) model->final_mix = read_stream_mix(model, mix, NULL);
    else model->final_norm = read_norm(model, fields, "norm", model->width);
    require(mix || model->final_norm.kind != NO_NORM, "a head must have a norm");
    model->head = linear_from(model, fields, "head", ANY, model->width);
    model->logit_scale = float_field(fields, "scale");
    if (optional_field(fields, "softcap")) model->softcap = float_field(fields, "softcap");
}

/* Every block's scratch starts where the `shared` scratch ends. */
static void take_block_scratch(Block *block, Arena shared, Arena *all) {
    if (block) block->take_scratch(block, &shared);
    cover(all, shared);
}

/* Returns the scratch's size. While it has no memory, that is all that this does. */
static size_t take_scratch(Transformer *model) {
    Scratch *s = &model->scratch;
    int rows = model->max_rows;
    Arena shared = {
        .base = s->memory,
        .max_rows = rows,
        .max_context = model->max_context,
        .threads = model->threads,
        .narrow = model->kernels->narrows && model->all_bf16,
    };
    s->normed = take_rows(&shared, rows, model->width, shared.narrow);
    s->output = take_rows(&shared, rows, model->width, false);
    s->converted = take_converted(&shared, rows, model->widest_input);
    s->rotations = take_rows(&shared, rows, model->widest_rotation, false);
    s->row_info = take_bytes(&shared, (size_t)rows * sizeof(RowInfo));

    Arena all = shared;
    take_block_scratch(model->per_layer_embedding, shared, &all);
    take_block_scratch(model->final_mix, shared, &all);
    for (const Layer *layer = model->layers; layer < model->layers + model->num_layers; layer++)
        for (int i = 0; i < layer->count; i++)
            take_block_scratch(layer->branches[i].block, shared, &all);
    return all.used;
}

bool transformer_open(Transformer *model, PyObject *fields) {
    model->threads = int_field(fields, "threads", 1, MAX_THREADS);
    model->max_rows = int_field(fields, "max_rows", 1, MAX_ROWS);
    model->max_context = int_field(fields, "max_context", 1, MAX_CONTEXT);
    model->hidden_size = int_field(fields, "hidden_size", 1, MAX_SIZE);
    int width = model->width = round_up(model->hidden_size, PANEL);
    model->streams = optional_int_field(fields, "streams", 1, MAX_STREAMS);
    model->columns =
        model->streams * width + optional_int_field(fields, "per_layer_values", 0, MAX_SIZE);
    model->all_bf16 = true;
    PyObject *layers = field(fields, "layers"), *head = field(fields, "head");
    if (!require(layers && PyTuple_Check(layers) && within(PyTuple_Size(layers), 1, MAX_SIZE),
                 "layers must be a tuple with a layer or more"))
        return false;

    if (optional_field(fields, "input") &&
        require(model->columns == 3 * width, "with an input, a row must have three widths"))
        model->input = read_linear(model, fields, "input", width, 2 * width);
    model->embedding_norm = read_norm(model, fields, "embedding_norm", width);
    PyObject *per_layer = optional_field(fields, "per_layer_embedding");
    if (per_layer) model->per_layer_embedding = read_per_layer_embedding(model, per_layer);
    if (head != Py_None) read_head(model, head);
    model->num_layers = (int)PyTuple_Size(layers);
    model->layers = allocate(model, (size_t)model->num_layers * sizeof(Layer));
    for (int i = 0; i < model->num_layers && !PyErr_Occurred(); i++)
        model->layers[i] = read_layer(model, PyTuple_GetItem(layers, i));
    int last = model->num_layers - 1;
    model->last_stateful_layer = last - optional_int_field(fields, "stateless_tail", 0, last);
    if (PyErr_Occurred()) return false;
    model->scratch.size = take_scratch(model);
    model->scratch.memory = aligned_alloc(64, model->scratch.size);
    model->owns_pool = !model->pool;
    if (model->owns_pool) model->pool = pool_create(model->threads);
    if (!model->scratch.memory || !model->pool) return PyErr_NoMemory();
    take_scratch(model);
    return true;
}

void transformer_close(Transformer *model) {
    if (model->pool && model->owns_pool) pool_destroy(model->pool);
    free(model->scratch.memory);
    release_buffers(&model->buffers);
}
