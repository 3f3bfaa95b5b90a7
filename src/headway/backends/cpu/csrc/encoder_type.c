/* The Python type Encoder. Every shape and index is checked here. */
#include "boundary.h"

#include "encoder.h"

typedef struct {
    PyObject_HEAD
    Encoder encoder;
    Loans loans; /* the weights */
    bool busy;   /* a call is using the scratch, without the GIL */
} Object;

static bool check_shape(const EncoderShape *s) {
    require(within(s->width, 1, MAX_SIZE) && s->width % PANEL == 0 &&
                within(s->intermediate, 1, MAX_SIZE) && s->intermediate % PANEL == 0,
            "hidden_size and intermediate_size must be multiples of 32, up to 2^20");
    require(within(s->heads, 1, MAX_HEADS) && s->width % (s->heads * STRIP) == 0 &&
                s->width / s->heads <= MAX_HEAD_DIM,
            "heads must split hidden_size into multiples of 16, up to 256");
    require(within(s->max_rows, 1, MAX_ROWS), "max_rows must be from 1 to 2^14");
    return require(within(s->threads, 1, MAX_THREADS), "threads must be from 1 to 1024");
}

static Affine borrow_norm(Object *self, PyObject *const pair[2], const char *name) {
    int width = self->encoder.shape.width;
    return (Affine){borrow_vector(&self->loans, pair[0], name, width, false),
                    borrow_vector(&self->loans, pair[1], name, width, false)};
}

static Linear borrow_linear(Object *self, PyObject *const pair[2], const char *name, int outputs,
                            int inputs) {
    Encoder *encoder = &self->encoder;
    Matrix weight = borrow_matrix(&self->loans, encoder->kernels, pair[0], name, outputs, inputs);
    encoder->shape.all_bf16 &= weight.type == BF16;
    return (Linear){weight, borrow_vector(&self->loans, pair[1], name, outputs, false)};
}

static bool borrow_layer(Object *self, EncoderLayer *layer, PyObject *parts) {
    PyObject *p[12];
    if (!require(PyTuple_Check(parts) && PyTuple_Size(parts) == 12,
                 "a layer must be a tuple of 12"))
        return false;
    for (int i = 0; i < 12; i++) p[i] = PyTuple_GetItem(parts, i);
    int width = self->encoder.shape.width, intermediate = self->encoder.shape.intermediate;
    layer->attention_norm = borrow_norm(self, p, "attention_norm");
    layer->qkv = borrow_linear(self, p + 2, "qkv", 3 * width, width);
    layer->o = borrow_linear(self, p + 4, "o", width, width);
    layer->mlp_norm = borrow_norm(self, p + 6, "mlp_norm");
    layer->up = borrow_linear(self, p + 8, "up", intermediate, width);
    layer->down = borrow_linear(self, p + 10, "down", width, intermediate);
    return !PyErr_Occurred();
}

static bool borrow_layers(Object *self, PyObject *layers) {
    Encoder *encoder = &self->encoder;
    if (!require(within(PyTuple_Size(layers), 1, MAX_SIZE), "there must be a layer")) return false;
    encoder->num_layers = (int)PyTuple_Size(layers);
    encoder->layers = PyMem_Calloc((size_t)encoder->num_layers, sizeof(EncoderLayer));
    if (!encoder->layers) return PyErr_NoMemory();
    for (int i = 0; i < encoder->num_layers; i++)
        if (!borrow_layer(self, &encoder->layers[i], PyTuple_GetItem(layers, i))) return false;
    return true;
}

static bool initialise(Object *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {
        "variant",  "activation", "threads", "hidden_size", "intermediate_size", "heads",
        "max_rows", "norm_eps",   "layers",  "final_gain",  "final_bias",        NULL};
    Encoder *encoder = &self->encoder;
    EncoderShape *s = &encoder->shape;
    const char *variant, *activation;
    PyObject *layers, *final_norm[2];
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "ssiiiiifO!OO:Encoder", names, &variant,
                                     &activation, &s->threads, &s->width, &s->intermediate,
                                     &s->heads, &s->max_rows, &s->norm_eps, &PyTuple_Type, &layers,
                                     final_norm, final_norm + 1))
        return false;
    encoder->kernels = find_variant(variant);
    s->all_bf16 = true;
    s->activation = find_activation(activation);
    if (!check_shape(s)) return false;

    encoder->final_norm = borrow_norm(self, final_norm, "final_norm");
    if (!borrow_layers(self, layers)) return false;
    return encoder_open(encoder) || PyErr_NoMemory();
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && !initialise((Object *)self, args, keywords)) Py_CLEAR(self);
    return self;
}

static void destroy(Object *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    encoder_close(&self->encoder);
    PyMem_Free(self->encoder.layers);
    loans_release(&self->loans);
    PyObject_Free(self);
    Py_DECREF(type);
}

static bool check_batch(const EncoderShape *shape, const EncoderBatch *batch) {
    long long total = 0;
    for (int s = 0; s < batch->sequences; s++) {
        require(batch->lengths[s] > 0, "lengths must be 1 or more");
        total += batch->lengths[s];
    }
    require(total == batch->rows, "lengths must add up to the rows of hidden");
    return require(batch->rows <= shape->max_rows, "hidden has more than max_rows rows");
}

static PyObject *run(Object *self, PyObject *args) {
    const Encoder *encoder = &self->encoder;
    PyObject *hidden, *lengths, *pause_word;
    EncoderBatch batch = {.rows = ANY};
    int first_only, first, end, next = 0;
    if (!PyArg_ParseTuple(args, "OOpiiOi:run", &hidden, &lengths, &first_only, &first, &end,
                          &pause_word, &batch.pause.below))
        return NULL;

    Loans loans = NULL;
    Expected expected = {"lengths", 'i', 1, {ANY}};
    batch.lengths = borrow(&loans, lengths, &expected);
    batch.sequences = (int)expected.shape[0];
    batch.hidden = borrow_rows(&loans, hidden, "hidden", &batch.rows, encoder->shape.width);
    batch.first_only = first_only;
    batch.pause.word = borrow_pause_word(&loans, pause_word);
    if (require(first >= 0 && within(end, first, encoder->num_layers),
                "the layers are out of range") &&
        check_batch(&encoder->shape, &batch))
        WITHOUT_GIL(self, next = encoder_run(encoder, &batch, first, end));
    loans_release(&loans);
    return PyErr_Occurred() ? NULL : PyLong_FromLong(next);
}

static PyMethodDef methods[] = {{"run", (PyCFunction)run, METH_VARARGS, NULL}, {0}};

PyType_Spec encoder_type = {
    .name = "headway.backends.cpu._kernels.Encoder",
    .basicsize = sizeof(Object),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots =
        (PyType_Slot[]){
            {Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}},
};
