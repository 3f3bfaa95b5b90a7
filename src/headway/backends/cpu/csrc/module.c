/* The extension module and its type, Transformer. _kernels.pyi has the signatures. Every shape and
 * index is checked here, so the code behind it checks none. */
#include "arrays.h"

#include <math.h>
#include <string.h>

#include "transformer.h"

enum { MAX_HEADS = 1024, MAX_ROWS = 1 << 14, MAX_CONTEXT = 1 << 30, MAX_THREADS = 1024 };

/* Every build of the kernels, best first, and then NULL. */
static const Kernels *const VARIANTS[] = {
#if defined(__x86_64__)
    &avx512_bf16_kernels, &avx512_vnni_kernels,
    &avx512_kernels,      &avx2_kernels,
#endif
    &portable_kernels,    NULL,
};

static const Kernels *find_variant(const char *name) {
    for (const Kernels *const *v = VARIANTS; *v; v++)
        if (strcmp(name, (*v)->name) == 0 && (*v)->supported()) return *v;
    require(false, "variant must be one that this CPU can run");
    return NULL;
}

/* What the layers that use one page table need of it. */
typedef struct {
    int pages;  /* in the smallest of their caches, or 0 if no layer uses the table */
    int window; /* the widest of their windows */
} PagePool;

typedef struct {
    PyObject_HEAD
    Transformer model;
    PagePool full, sliding;
    Buffers buffers; /* the weights and the KV caches */
    bool busy;       /* a call is using the scratch, without the GIL */
} Object;

/* ---- Building a model from the dicts that model.py makes ---- */

/* Reads `block[name]`, which may be None. */
static Norm read_norm(Object *self, PyObject *block, const char *name, int width) {
    PyObject *fields = field(block, name);
    if (fields == Py_None) return (Norm){NO_NORM};
    Norm norm = {RMS_NORM + choice_field(fields, "kind", (const char *[]){"rms", "layer", NULL})};
    norm.eps = float_field(fields, "eps");
    norm.gain = borrow_vector(&self->buffers, field(fields, "weight"), name, width, false);
    if (norm.kind == LAYER_NORM) {
        require(self->model.hidden_size == self->model.width,
                "with a layer norm, hidden_size must be a multiple of 32");
        norm.bias = borrow_vector(&self->buffers, field(fields, "bias"), name, width, false);
    }
    return norm;
}

static Linear read_linear(Object *self, PyObject *fields, const char *name, int outputs,
                          int inputs) {
    Matrix weight = borrow_matrix(&self->buffers, field(fields, "weight"), name, outputs, inputs);
    require(weight.type != I16 || self->model.kernels->dots_i16, "this variant takes no int16");
    self->model.all_bf16 &= weight.type == BF16;
    PyObject *bias = field(fields, "bias");
    return (Linear){weight, borrow_vector(&self->buffers, bias, name, weight.outputs, true)};
}

static void read_cache(Object *self, Attention *a, PyObject *array) {
    ArraySpec spec = {
        "cache", 'H', 4, {a->kv_heads, ANY, 2, a->head_dim * STRIP}, .writable = true};
    half *data = borrow(&self->buffers, array, &spec);
    a->cache = (KVCache){data, (int)spec.shape[1], a->head_dim};
    require(a->cache.pages > 0, "a cache must have a page");
    PagePool *pool = a->window ? &self->sliding : &self->full;
    pool->pages = pool->pages ? min(pool->pages, a->cache.pages) : a->cache.pages;
    pool->window = max(pool->window, a->window);
}

static void read_attention(Object *self, Attention *a, PyObject *fields) {
    a->heads = int_field(fields, "heads", 1, MAX_HEADS);
    a->kv_heads = int_field(fields, "kv_heads", 1, MAX_HEADS);
    a->head_dim = int_field(fields, "head_dim", STRIP, MAX_HEAD_DIM);
    a->scale = float_field(fields, "scale");
    a->causal = int_field(fields, "causal", false, true);
    a->window = int_field(fields, "window", 0, MAX_CONTEXT);
    require(a->kv_heads && a->heads % a->kv_heads == 0, "heads must be a multiple of kv_heads");
    require(a->head_dim % STRIP == 0, "head_dim must be a multiple of 16");
    require(a->causal || !a->window, "only causal attention can have a window");

    int width = self->model.width, q = a->heads * a->head_dim, kv = a->kv_heads * a->head_dim;
    PyObject *qkv = field(fields, "qkv");
    Py_ssize_t parts = qkv && PyTuple_Check(qkv) ? PyTuple_Size(qkv) : 0;
    if (!require(parts == 1 || parts == 3, "qkv must be a tuple of 1 or 3 matrices")) return;
    for (int i = 0; i < parts; i++) {
        int outputs = parts == 1 ? q + 2 * kv : i == 0 ? q : kv;
        a->qkv[i] = read_linear(self, PyTuple_GetItem(qkv, i), "qkv", outputs, width);
    }
    a->out = read_linear(self, field(fields, "o"), "o", width, q);
    a->q_norm = read_norm(self, fields, "q_norm", a->head_dim);
    a->k_norm = read_norm(self, fields, "k_norm", a->head_dim);
    require(a->q_norm.kind != LAYER_NORM && a->k_norm.kind != LAYER_NORM,
            "q_norm and k_norm must be RMS norms");
    a->frequencies = borrow_vector(&self->buffers, field(fields, "frequencies"), "frequencies",
                                   a->head_dim / 2, true);
    read_cache(self, a, field(fields, "cache"));
}

static void read_dense(Object *self, Dense *dense, PyObject *fields) {
    int width = self->model.width;
    int size = dense->size = round_up(int_field(fields, "intermediate_size", 1, MAX_SIZE), STRIP);
    dense->activation =
        choice_field(fields, "activation", (const char *[]){"silu", "gelu_tanh", "gelu", NULL});
    dense->gated = int_field(fields, "gated", false, true);
    dense->up = read_linear(self, field(fields, "up"), "up", dense->gated ? 2 * size : size, width);
    dense->down = read_linear(self, field(fields, "down"), "down", width, size);
}

static Branch read_branch(Object *self, PyObject *fields) {
    int width = self->model.width;
    return (Branch){
        .before = read_norm(self, fields, "before", width),
        .after = read_norm(self, fields, "after", width),
        .after_sum = read_norm(self, fields, "after_sum", width),
        .scale = float_field(fields, "residual_scale"),
    };
}

static void read_mixer(Object *self, Mixer *mixer, PyObject *fields) {
    mixer->branch = read_branch(self, fields);
    switch (mixer->kind = choice_field(fields, "kind", (const char *[]){"attention", NULL})) {
    case ATTENTION:
        read_attention(self, &mixer->attention, fields);
        break;
    }
}

static void read_feed_forward(Object *self, FeedForward *ffn, PyObject *fields) {
    ffn->branch = read_branch(self, fields);
    switch (ffn->kind = choice_field(fields, "kind", (const char *[]){"dense", NULL})) {
    case DENSE:
        read_dense(self, &ffn->dense, fields);
        break;
    }
}

static bool read_model(Object *self, PyObject *fields) {
    Transformer *model = &self->model;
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

    model->embedding_norm = read_norm(self, fields, "embedding_norm", width);
    if (head != Py_None) {
        model->final_norm = read_norm(self, head, "norm", width);
        require(model->final_norm.kind != NO_NORM, "a head must have a norm");
        model->head = read_linear(self, head, "head", ANY, width);
        model->logit_scale = float_field(head, "scale");
    }
    model->num_layers = (int)PyTuple_Size(layers);
    model->layers = PyMem_Calloc((size_t)model->num_layers, sizeof(Layer));
    if (!model->layers) return PyErr_NoMemory();
    for (int i = 0; i < model->num_layers; i++) {
        PyObject *layer = PyTuple_GetItem(layers, i);
        read_mixer(self, &model->layers[i].mixer, field(layer, "mixer"));
        read_feed_forward(self, &model->layers[i].ffn, field(layer, "ffn"));
    }
    return !PyErr_Occurred() && (transformer_open(model) || PyErr_NoMemory());
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    const char *variant;
    if (!PyArg_ParseTuple(args, "s:Transformer", &variant) ||
        !require(keywords, "Transformer takes its model as keywords"))
        return NULL;
    Object *self = (Object *)PyType_GenericAlloc(type, 0);
    if (self && !((self->model.kernels = find_variant(variant)) && read_model(self, keywords)))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void destroy(Object *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    transformer_close(&self->model);
    PyMem_Free(self->model.layers);
    release_buffers(&self->buffers);
    PyObject_Free(self);
    Py_DECREF(type);
}

/* ---- The methods ---- */

#define WITHOUT_GIL(self, call)                                                                    \
    if (require(!self->busy, "another thread is using this model")) {                              \
        self->busy = true;                                                                         \
        PyThreadState *state = PyEval_SaveThread();                                                \
        call;                                                                                      \
        PyEval_RestoreThread(state);                                                               \
        self->busy = false;                                                                        \
    }

static bool check_rows(const Transformer *model, const Batch *batch) {
    long long total = 0;
    for (int s = 0; s < batch->sequences; s++) {
        require(batch->starts[s] >= 0 && batch->counts[s] > 0,
                "a start or a count is out of range");
        require((long long)batch->starts[s] + batch->counts[s] <= model->max_context,
                "a sequence ends past max_context");
        total += batch->counts[s];
    }
    require(total == batch->rows, "counts must add up to the rows of hidden");
    for (int i = 0; i < batch->outputs; i++)
        if (!within(batch->output_rows[i], i ? batch->output_rows[i - 1] + 1 : 0, batch->rows - 1))
            return require(false, "output_rows must be rows of hidden, in ascending order");
    return require(batch->rows <= model->max_rows, "hidden has more than max_rows rows");
}

/* Checks only the entries that a layer will read, so a window costs the same at any position. */
static bool check_pages(const Batch *batch, PageTable table, PagePool pool) {
    for (int s = 0; pool.pages && s < batch->sequences; s++) {
        int end = ceil_div(batch->starts[s] + batch->counts[s], STRIP);
        if (end > table.width) return require(false, "a sequence ends past its pages");
        for (int p = first_visible(batch->starts[s], pool.window) / STRIP; p < end; p++)
            if (!within(pages_of(table, s)[p], 0, pool.pages - 1))
                return require(false, "a page is out of range");
    }
    return true;
}

static PageTable borrow_table(Buffers *buffers, PyObject *array, const char *name, int *sequences) {
    ArraySpec spec = {name, 'i', 2, {*sequences, ANY}};
    const int32_t *data = borrow(buffers, array, &spec);
    *sequences = (int)spec.shape[0];
    return (PageTable){data, (int)spec.shape[1]};
}

static PyObject *run(Object *self, PyObject *args) {
    const Transformer *model = &self->model;
    PyObject *hidden, *starts, *counts, *pages, *window_pages, *output_rows, *pause_word;
    Batch batch = {.rows = ANY, .sequences = ANY};
    int first, end, next = 0;
    if (!PyArg_ParseTuple(args, "OOOOOOiiOi:run", &hidden, &starts, &counts, &pages, &window_pages,
                          &output_rows, &first, &end, &pause_word, &batch.pause_below))
        return NULL;

    Buffers buffers = NULL;
    batch.pages = borrow_table(&buffers, pages, "pages", &batch.sequences);
    if (window_pages == Py_None) window_pages = pages;
    batch.window_pages = borrow_table(&buffers, window_pages, "window_pages", &batch.sequences);
    batch.starts = borrow(&buffers, starts, &(ArraySpec){"starts", 'i', 1, {batch.sequences}});
    batch.counts = borrow(&buffers, counts, &(ArraySpec){"counts", 'i', 1, {batch.sequences}});
    batch.hidden = borrow_rows(&buffers, hidden, "hidden", &batch.rows, model->width);
    ArraySpec outputs = {"output_rows", 'i', 1, {ANY}, .optional = true};
    batch.output_rows = borrow(&buffers, output_rows, &outputs);
    batch.outputs = (int)outputs.shape[0];
    batch.pause_word =
        borrow(&buffers, pause_word, &(ArraySpec){"pause_word", 'i', 1, {1}, .optional = true});
    if (require(first >= 0 && within(end, first, model->num_layers),
                "the layers are out of range") &&
        check_rows(model, &batch) && check_pages(&batch, batch.pages, self->full) &&
        check_pages(&batch, batch.window_pages, self->sliding))
        WITHOUT_GIL(self, next = transformer_run(model, &batch, first, end));
    release_buffers(&buffers);
    return PyErr_Occurred() ? NULL : PyLong_FromLong(next);
}

static PyObject *logits(Object *self, PyObject *args) {
    const Transformer *model = &self->model;
    PyObject *out_array, *hidden_array;
    if (!PyArg_ParseTuple(args, "OO:logits", &out_array, &hidden_array) ||
        !require(model->head.weight.data, "this model has no head"))
        return NULL;

    Buffers buffers = NULL;
    int rows = ANY;
    Rows hidden = borrow_rows(&buffers, hidden_array, "hidden", &rows, model->width);
    Rows out = borrow_rows(&buffers, out_array, "out", &rows, model->head.weight.outputs);
    if (require(rows <= model->max_rows, "hidden has more than max_rows rows"))
        WITHOUT_GIL(self, transformer_logits(model, out, hidden, rows));
    release_buffers(&buffers);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static bool check_samplings(const Sampling *samplings, int rows) {
    for (const Sampling *s = samplings; s < samplings + rows; s++)
        require(s->temperature >= 0 && isfinite(s->temperature) && s->top_k >= 0 && s->top_p >= 0 &&
                    s->min_p >= 0 && s->min_p <= 1 && s->uniform >= 0 && s->uniform < 1,
                "a sampling setting is out of range");
    return !PyErr_Occurred();
}

static PyObject *sample(Object *self, PyObject *args) {
    const Transformer *model = &self->model;
    PyObject *tokens, *logits_array, *samplings, *masks = Py_None;
    if (!PyArg_ParseTuple(args, "OOO|O:sample", &tokens, &logits_array, &samplings, &masks) ||
        !require(model->head.weight.data, "this model has no head"))
        return NULL;

    Buffers buffers = NULL;
    int rows = ANY, settings = sizeof(Sampling) / sizeof(float);
    SampleJob job = {.width = model->head.weight.outputs};
    job.logits = borrow_rows(&buffers, logits_array, "logits", &rows, job.width);
    job.tokens = borrow(&buffers, tokens, &(ArraySpec){"tokens", 'i', 1, {rows}, .writable = true});
    job.samplings =
        borrow(&buffers, samplings, &(ArraySpec){"samplings", 'f', 2, {rows, settings}});
    ArraySpec words = {"masks", 'I', 2, {rows, job.width / 32}, .optional = true};
    job.masks = borrow(&buffers, masks, &words);
    if (!PyErr_Occurred() && check_samplings(job.samplings, rows))
        WITHOUT_GIL(self, transformer_sample(model, &job, rows));
    release_buffers(&buffers);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"run", (PyCFunction)run, METH_VARARGS, NULL},
    {"logits", (PyCFunction)logits, METH_VARARGS, NULL},
    {"sample", (PyCFunction)sample, METH_VARARGS, NULL},
    {0},
};

static PyType_Spec transformer_type = {
    .name = "headway.backends.cpu._kernels.Transformer",
    .basicsize = sizeof(Object),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots =
        (PyType_Slot[]){
            {Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}},
};

/* ---- The module ---- */

static PyObject *variants(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(0);
    for (const Kernels *const *v = VARIANTS; names && *v; v++) {
        if (!(*v)->supported()) continue;
        PyObject *name = PyUnicode_FromString((*v)->name);
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *quickest_dtype(PyObject *module, PyObject *args) {
    const char *name;
    const Kernels *kernels = PyArg_ParseTuple(args, "s", &name) ? find_variant(name) : NULL;
    if (!kernels) return NULL;
    return PyUnicode_FromString(kernels->narrows    ? "bfloat16"
                                : kernels->dots_i16 ? "int16"
                                                    : "float16");
}

static PyMethodDef functions[] = {
    {"variants", variants, METH_NOARGS, NULL},
    {"quickest_dtype", quickest_dtype, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", NULL, -1, functions};

PyMODINIT_FUNC PyInit__kernels(void) {
    PyObject *module = PyModule_Create(&definition);
    PyObject *type = module ? PyType_FromSpec(&transformer_type) : NULL;
    if (!type || PyModule_AddType(module, (PyTypeObject *)type) < 0 ||
        PyModule_AddIntMacro(module, STRIP) < 0 || PyModule_AddIntMacro(module, PANEL) < 0 ||
        PyModule_AddIntMacro(module, GROUP) < 0 || PyModule_AddIntMacro(module, I16_LENGTH) < 0)
        Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
