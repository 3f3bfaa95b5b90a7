/* The Python type Decoder. Every shape and index is checked here. */
#include "boundary.h"

#include <math.h>

#include "decoder.h"

typedef struct {
    PyObject_HEAD
    Decoder decoder;
    Loans loans; /* the weights and the KV cache */
    bool busy;   /* a call is using the scratch, without the GIL */
} Object;

static bool check_shape(const Shape *s) {
    require(within(s->hidden_size, 1, MAX_SIZE) && within(s->intermediate, 1, MAX_SIZE),
            "hidden_size and intermediate_size must be from 1 to 2^20");
    require(within(s->heads, 1, MAX_HEADS) && s->kv_heads > 0 && s->heads % s->kv_heads == 0,
            "heads must be from 1 to 1024, and a multiple of kv_heads");
    require(within(s->head_dim, STRIP, MAX_HEAD_DIM) && s->head_dim % STRIP == 0,
            "head_dim must be a multiple of 16, up to 256");
    require(s->pages > 0 && within(s->max_context, 1, 1 << 30),
            "pages or max_context is out of range");
    require(within(s->max_rows, 1, MAX_ROWS), "max_rows must be from 1 to 2^14");
    return require(within(s->threads, 1, MAX_THREADS), "threads must be from 1 to 1024");
}

static Matrix borrow_weights(Object *self, PyObject *parts, const char *name, int outputs,
                             int inputs) {
    Matrix matrix =
        borrow_matrix(&self->loans, self->decoder.kernels, parts, name, outputs, inputs);
    self->decoder.shape.all_bf16 &= matrix.type == BF16;
    return matrix;
}

static void borrow_qkv(Object *self, Layer *layer, PyObject *parts) {
    const Shape *s = &self->decoder.shape;
    Py_ssize_t count = PyTuple_Check(parts) ? PyTuple_Size(parts) : 0;
    if (!require(count == 1 || count == 3, "qkv must be a tuple of 1 or 3 matrices")) return;
    for (int i = 0; i < count; i++) {
        int outputs = count == 1 ? qkv_columns(s) : (i ? s->kv_heads : s->heads) * s->head_dim;
        layer->qkv[i] = borrow_weights(self, PyTuple_GetItem(parts, i), "qkv", outputs, s->width);
    }
}

static bool borrow_layer(Object *self, Layer *layer, PyObject *parts) {
    static char *names[] = {"qkv",
                            "o",
                            "gate_up",
                            "down",
                            "attention_norm",
                            "mlp_norm",
                            "post_attention_norm",
                            "post_mlp_norm",
                            "qkv_bias",
                            "q_norm",
                            "k_norm",
                            "frequencies",
                            "cache",
                            "window",
                            NULL};
    PyObject *p[13], *no_arguments = PyTuple_New(0);
    bool parsed = no_arguments && require(PyDict_Check(parts), "a layer must be a dict") &&
                  PyArg_ParseTupleAndKeywords(no_arguments, parts, "OOOOOOOOOOOOOi:layer", names, p,
                                              p + 1, p + 2, p + 3, p + 4, p + 5, p + 6, p + 7,
                                              p + 8, p + 9, p + 10, p + 11, p + 12, &layer->window);
    Py_XDECREF(no_arguments);
    if (!parsed) return false;

    const Shape *s = &self->decoder.shape;
    Loans *loans = &self->loans;
    borrow_qkv(self, layer, p[0]);
    layer->o = borrow_weights(self, p[1], names[1], s->width, s->heads * s->head_dim);
    layer->gate_up = borrow_weights(self, p[2], names[2], 2 * s->intermediate, s->width);
    layer->down = borrow_weights(self, p[3], names[3], s->width, s->intermediate);
    layer->attention_norm = borrow_vector(loans, p[4], names[4], s->width, false);
    layer->mlp_norm = borrow_vector(loans, p[5], names[5], s->width, false);
    layer->post_attention_norm = borrow_vector(loans, p[6], names[6], s->width, true);
    layer->post_mlp_norm = borrow_vector(loans, p[7], names[7], s->width, true);
    layer->qkv_bias = borrow_vector(loans, p[8], names[8], qkv_columns(s), true);
    layer->q_norm = borrow_vector(loans, p[9], names[9], s->head_dim, true);
    layer->k_norm = borrow_vector(loans, p[10], names[10], s->head_dim, true);
    layer->frequencies = borrow_vector(loans, p[11], names[11], s->head_dim / 2, false);
    Expected cache = {names[12], 'H', 4, {s->kv_heads, s->pages, 2, s->head_dim * STRIP}, true};
    layer->cache = (Cache){borrow(loans, p[12], &cache), s->pages, s->head_dim};
    return require(layer->window >= 0, "window must be 0 or more");
}

static bool borrow_layers(Object *self, PyObject *layers) {
    Decoder *decoder = &self->decoder;
    if (!require(within(PyTuple_Size(layers), 1, MAX_SIZE), "there must be a layer")) return false;
    decoder->num_layers = (int)PyTuple_Size(layers);
    decoder->layers = PyMem_Calloc((size_t)decoder->num_layers, sizeof(Layer));
    if (!decoder->layers) return PyErr_NoMemory();
    for (int i = 0; i < decoder->num_layers; i++)
        if (!borrow_layer(self, &decoder->layers[i], PyTuple_GetItem(layers, i))) return false;
    return true;
}

static bool initialise(Object *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {
        "variant",     "activation", "threads",         "hidden_size", "intermediate_size",
        "heads",       "kv_heads",   "head_dim",        "pages",       "max_rows",
        "max_context", "norm_eps",   "attention_scale", "layers",      "final_norm",
        "head",        NULL};
    Decoder *decoder = &self->decoder;
    Shape *s = &decoder->shape;
    const char *variant, *activation;
    PyObject *layers, *final_norm, *head;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "ssiiiiiiiiiffO!OO:Decoder", names, &variant,
                                     &activation, &s->threads, &s->hidden_size, &s->intermediate,
                                     &s->heads, &s->kv_heads, &s->head_dim, &s->pages, &s->max_rows,
                                     &s->max_context, &s->norm_eps, &s->attention_scale,
                                     &PyTuple_Type, &layers, &final_norm, &head))
        return false;
    decoder->kernels = find_variant(variant);
    s->all_bf16 = true;
    s->activation = find_activation(activation);
    if (!check_shape(s)) return false;
    s->width = ceil_div(s->hidden_size, PANEL) * PANEL;
    s->intermediate = ceil_div(s->intermediate, STRIP) * STRIP;

    Loans *loans = &self->loans;
    if (head != Py_None) {
        decoder->final_norm = borrow_vector(loans, final_norm, "final_norm", s->width, false);
        decoder->head = borrow_weights(self, head, "head", ANY, s->width);
    }
    if (!borrow_layers(self, layers)) return false;
    return decoder_open(decoder) || PyErr_NoMemory();
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && !initialise((Object *)self, args, keywords)) Py_CLEAR(self);
    return self;
}

static void destroy(Object *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    decoder_close(&self->decoder);
    PyMem_Free(self->decoder.layers);
    loans_release(&self->loans);
    PyObject_Free(self);
    Py_DECREF(type);
}

static bool check_step(const Shape *shape, const Step *step, int rows) {
    long long total = 0;
    for (int s = 0; s < step->sequences; s++) {
        long long end = (long long)step->starts[s] + step->counts[s];
        require(step->starts[s] >= 0 && step->counts[s] > 0, "a start or a count is out of range");
        require(within(step->reads[s], 0, step->counts[s]), "reads must be from 0 to counts");
        require(end <= shape->max_context, "a sequence ends past max_context");
        if (!require(end <= step->table_width * STRIP, "a sequence ends past its pages"))
            return false;
        const int32_t *pages = step->pages + (size_t)s * (size_t)step->table_width;
        for (int p = 0; p < ceil_div((int)end, STRIP); p++)
            if (!within(pages[p], 0, shape->pages - 1))
                return require(false, "a page is out of range");
        total += step->counts[s];
    }
    require(total == rows, "counts must add up to the rows of hidden");
    return require(rows <= shape->max_rows, "hidden has more than max_rows rows");
}

static PyObject *run(Object *self, PyObject *args) {
    const Decoder *decoder = &self->decoder;
    PyObject *hidden, *starts, *counts, *reads, *pages, *pause_word;
    Step step;
    int first, end, rows = ANY, next = 0;
    if (!PyArg_ParseTuple(args, "OOOOOiiOi:run", &hidden, &starts, &counts, &reads, &pages, &first,
                          &end, &pause_word, &step.pause.below))
        return NULL;

    Loans loans = NULL;
    Expected table = {"pages", 'i', 2, {ANY, ANY}};
    step.pages = borrow(&loans, pages, &table);
    step.sequences = (int)table.shape[0];
    step.table_width = (int)table.shape[1];
    step.starts = borrow(&loans, starts, &(Expected){"starts", 'i', 1, {step.sequences}});
    step.counts = borrow(&loans, counts, &(Expected){"counts", 'i', 1, {step.sequences}});
    step.reads = borrow(&loans, reads, &(Expected){"reads", 'i', 1, {step.sequences}});
    step.hidden = borrow_rows(&loans, hidden, "hidden", &rows, decoder->shape.width);
    step.pause.word = borrow_pause_word(&loans, pause_word);
    if (require(first >= 0 && within(end, first, decoder->num_layers),
                "the layers are out of range") &&
        check_step(&decoder->shape, &step, rows))
        WITHOUT_GIL(self, next = decoder_run(decoder, &step, first, end));
    loans_release(&loans);
    return PyErr_Occurred() ? NULL : PyLong_FromLong(next);
}

static PyObject *logits(Object *self, PyObject *args) {
    const Decoder *decoder = &self->decoder;
    PyObject *out_array, *hidden_array;
    if (!PyArg_ParseTuple(args, "OO:logits", &out_array, &hidden_array)) return NULL;
    if (!require(decoder->final_norm, "this decoder has no head")) return NULL;

    Loans loans = NULL;
    int rows = ANY;
    Rows hidden = borrow_rows(&loans, hidden_array, "hidden", &rows, decoder->shape.width);
    Rows out = borrow_rows(&loans, out_array, "out", &rows, decoder->head.outputs);
    if (require(rows <= decoder->shape.max_rows, "hidden has more than max_rows rows"))
        WITHOUT_GIL(self, decoder_logits(decoder, out, hidden, rows));
    loans_release(&loans);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static bool check_draws(const Draw *draws, int rows) {
    for (const Draw *d = draws; d < draws + rows; d++)
        require(d->temperature >= 0 && isfinite(d->temperature) && d->top_k >= 0 && d->top_p >= 0 &&
                    d->min_p >= 0 && d->min_p <= 1 && d->uniform >= 0 && d->uniform < 1,
                "a draw is out of range");
    return !PyErr_Occurred();
}

static PyObject *sample(Object *self, PyObject *args) {
    PyObject *tokens, *logits_array, *draws, *masks = Py_None;
    if (!PyArg_ParseTuple(args, "OOO|O:sample", &tokens, &logits_array, &draws, &masks))
        return NULL;
    if (!require(self->decoder.final_norm, "this decoder has no head")) return NULL;

    Loans loans = NULL;
    int rows = ANY;
    Sample job = {.width = self->decoder.head.outputs};
    job.logits = borrow_rows(&loans, logits_array, "logits", &rows, job.width);
    job.tokens = borrow(&loans, tokens, &(Expected){"tokens", 'i', 1, {rows}, true});
    job.draws =
        borrow(&loans, draws, &(Expected){"draws", 'f', 2, {rows, sizeof(Draw) / sizeof(float)}});
    Expected words = {"masks", 'I', 2, {rows, job.width / 32}, .optional = true};
    job.masks = borrow(&loans, masks, &words);
    if (!PyErr_Occurred() && check_draws(job.draws, rows))
        WITHOUT_GIL(self, decoder_sample(&self->decoder, &job, rows));
    loans_release(&loans);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef decoder_methods[] = {
    {"run", (PyCFunction)run, METH_VARARGS, NULL},
    {"logits", (PyCFunction)logits, METH_VARARGS, NULL},
    {"sample", (PyCFunction)sample, METH_VARARGS, NULL},
    {0},
};

PyType_Spec decoder_type = {
    .name = "headway.backends.cpu._kernels.Decoder",
    .basicsize = sizeof(Object),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots =
        (PyType_Slot[]){
            {Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, decoder_methods}, {0}},
};
