/* The extension module and its type, Transformer. _kernels.pyi has the signatures. Every shape and
 * index is checked here, so the code behind it checks none. */
#include "arrays.h"

#include <math.h>
#include <string.h>

#include "numa.h"
#include "table.h"
#include "transformer.h"

/* Every build of the kernels, best first, and then NULL. */
static const Kernels *const VARIANTS[] = {
#if defined(__x86_64__)
    &avx512_bf16_kernels, &avx512_vnni_kernels,
    &avx512_kernels,
#if HAS_AVX2_VNNI
    &avx2_vnni_kernels,
#endif
    &avx2_kernels,
#elif defined(__aarch64__)
    &neon_dotprod_kernels,
#endif
    &portable_kernels,    NULL,
};

static const Kernels *find_variant(const char *name) {
    for (const Kernels *const *v = VARIANTS; *v; v++)
        if (strcmp(name, (*v)->name) == 0 && (*v)->supported()) return *v;
    require(false, "variant must be one that this CPU can run");
    return NULL;
}

typedef struct Object {
    PyObject_HEAD
    Transformer model;
    struct Object *owner; /* of the threads, if that is another model */
    int most_threads;     /* that the scratch has room for */
    bool lends_threads;
    bool busy; /* a call is using the threads and a scratch, without the GIL */
} Object;

static bool share_threads(Object *self, PyObject *keywords) {
    Object *owner = (Object *)optional_field(keywords, "threads_of");
    if (!owner) return true;
    if (!require(Py_TYPE((PyObject *)owner) == Py_TYPE((PyObject *)self) && !owner->owner,
                 "threads_of must be a Transformer with threads of its own"))
        return false;
    int_field(keywords, "threads", owner->model.threads, owner->model.threads);
    self->owner = (Object *)Py_NewRef((PyObject *)owner);
    self->model.pool = owner->model.pool;
    owner->lends_threads = true;
    return !PyErr_Occurred();
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    const char *variant;
    if (!PyArg_ParseTuple(args, "s:Transformer", &variant) ||
        !require(keywords, "Transformer takes its model as keywords"))
        return NULL;
    Object *self = (Object *)PyType_GenericAlloc(type, 0);
    if (self && !((self->model.kernels = find_variant(variant)) && share_threads(self, keywords) &&
                  transformer_open(&self->model, keywords)))
        Py_CLEAR(self);
    if (self) self->most_threads = self->model.threads;
    return (PyObject *)self;
}

static void destroy(Object *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    transformer_close(&self->model);
    Py_XDECREF((PyObject *)self->owner);
    PyObject_Free(self);
    Py_DECREF(type);
}

/* ---- The methods ---- */

static bool *busy(Object *self) { return self->owner ? &self->owner->busy : &self->busy; }

#define WITHOUT_GIL(self, call)                                                                    \
    if (require(!*busy(self), "another thread is using this model")) {                             \
        *busy(self) = true;                                                                        \
        PyThreadState *state = PyEval_SaveThread();                                                \
        call;                                                                                      \
        PyEval_RestoreThread(state);                                                               \
        *busy(self) = false;                                                                       \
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

static bool check_slots(const Batch *batch, int slots) {
    bool holds = true;
    for (int s = 0, row = 0; slots && s < batch->sequences; s++) {
        holds &= batch->starts[s] == 0 || within(batch->read_slots[s], 0, slots - 1);
        for (int left = batch->counts[s]; left > 0; left--)
            holds &= within(batch->write_slots[row++], left == 1 ? 0 : -1, slots - 1);
    }
    return require(holds, "a state slot is out of range");
}

static PageTable borrow_table(Buffers *buffers, PyObject *array, const char *name, int *sequences) {
    ArraySpec spec = {name, 'i', 2, {*sequences, ANY}};
    const int32_t *data = borrow(buffers, array, &spec);
    *sequences = (int)spec.shape[0];
    return (PageTable){data, (int)spec.shape[1]};
}

static PyObject *run(Object *self, PyObject *args) {
    const Transformer *model = &self->model;
    PyObject *hidden, *starts, *counts, *pages, *window_pages, *read_slots, *write_slots,
        *output_rows, *pause_word;
    Batch batch = {.rows = ANY, .sequences = ANY};
    int first, end, next = 0;
    if (!PyArg_ParseTuple(args, "OOOOOOOOiiOi:run", &hidden, &starts, &counts, &pages,
                          &window_pages, &read_slots, &write_slots, &output_rows, &first, &end,
                          &pause_word, &batch.pause_below))
        return NULL;

    Buffers buffers = NULL;
    batch.pages = borrow_table(&buffers, pages, "pages", &batch.sequences);
    if (window_pages == Py_None) window_pages = pages;
    batch.window_pages = borrow_table(&buffers, window_pages, "window_pages", &batch.sequences);
    batch.starts = borrow(&buffers, starts, &(ArraySpec){"starts", 'i', 1, {batch.sequences}});
    batch.counts = borrow(&buffers, counts, &(ArraySpec){"counts", 'i', 1, {batch.sequences}});
    batch.hidden = borrow_rows(&buffers, hidden, "hidden", &batch.rows, model->columns);
    bool is_stateless = !model->state_slots;
    batch.read_slots =
        borrow(&buffers, read_slots,
               &(ArraySpec){"read_slots", 'i', 1, {batch.sequences}, .optional = is_stateless});
    batch.write_slots =
        borrow(&buffers, write_slots,
               &(ArraySpec){"write_slots", 'i', 1, {batch.rows}, .optional = is_stateless});
    ArraySpec outputs = {"output_rows", 'i', 1, {ANY}, .optional = true};
    batch.output_rows = borrow(&buffers, output_rows, &outputs);
    batch.outputs = (int)outputs.shape[0];
    batch.pause_word =
        borrow(&buffers, pause_word, &(ArraySpec){"pause_word", 'i', 1, {1}, .optional = true});
    if (require(first >= 0 && within(end, first, model->num_layers),
                "the layers are out of range") &&
        check_rows(model, &batch) && check_pages(&batch, batch.pages, model->full) &&
        check_pages(&batch, batch.window_pages, model->sliding) &&
        check_slots(&batch, model->state_slots))
        WITHOUT_GIL(self, next = transformer_run(model, &batch, first, end));
    release_buffers(&buffers);
    return PyErr_Occurred() ? NULL : PyLong_FromLong(next);
}

static PyObject *logits(Object *self, PyObject *args) {
    const Transformer *model = &self->model;
    PyObject *out_array, *hidden_array;
    int tokens = model->head.weight.outputs;
    if (!PyArg_ParseTuple(args, "OO|i:logits", &out_array, &hidden_array, &tokens) ||
        !require(model->head.weight.data, "this model has no head") ||
        !require(within(tokens, 1, model->head.weight.outputs), "num_tokens is out of range"))
        return NULL;

    Buffers buffers = NULL;
    int rows = ANY;
    Rows hidden = borrow_rows(&buffers, hidden_array, "hidden", &rows, model->columns);
    Rows out = borrow_rows(&buffers, out_array, "out", &rows, model->head.weight.outputs);
    if (require(rows <= model->max_rows, "hidden has more than max_rows rows"))
        WITHOUT_GIL(self, transformer_logits(model, out, hidden, rows, round_up(tokens, PANEL)));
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

static PyObject *place_threads(Object *self, PyObject *args) {
    int threads;
    PyObject *cpus_array;
    if (!PyArg_ParseTuple(args, "iO:place_threads", &threads, &cpus_array) ||
        !require(within(threads, 1, self->most_threads), "threads is out of range") ||
        !require(!self->owner && !self->lends_threads, "another model shares these threads") ||
        !require(!self->busy, "another thread is using this model"))
        return NULL;

    Buffers buffers = NULL;
    ArraySpec spec = {"cpus", 'i', 1, {ANY}};
    const int32_t *cpus = borrow(&buffers, cpus_array, &spec);
    Pool *pool = PyErr_Occurred() ? NULL : pool_create(threads);
    if (pool) {
        if (spec.shape[0]) pool_confine(pool, cpus, (int)spec.shape[0]);
        pool_destroy(self->model.pool);
        self->model.pool = pool;
        self->model.threads = threads;
    }
    release_buffers(&buffers);
    return pool ? Py_NewRef(Py_None) : PyErr_Occurred() ? NULL : PyErr_NoMemory();
}

static PyObject *scratch_bytes(Object *self, PyObject *unused) {
    return PyLong_FromSize_t(self->model.scratch.size);
}

static PyMethodDef methods[] = {
    {"run", (PyCFunction)run, METH_VARARGS, NULL},
    {"logits", (PyCFunction)logits, METH_VARARGS, NULL},
    {"sample", (PyCFunction)sample, METH_VARARGS, NULL},
    {"place_threads", (PyCFunction)place_threads, METH_VARARGS, NULL},
    {"scratch_bytes", (PyCFunction)scratch_bytes, METH_NOARGS, NULL},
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

static PyObject *encoder_dtype(PyObject *module, PyObject *args) {
    const char *name;
    const Kernels *kernels = PyArg_ParseTuple(args, "s", &name) ? find_variant(name) : NULL;
    return kernels ? PyUnicode_FromString(kernels->encoder_dtype) : NULL;
}

static PyObject *round_to_int16(PyObject *module, PyObject *args) {
    const char *name;
    PyObject *data, *scales, *terms;
    if (!PyArg_ParseTuple(args, "sOOO", &name, &data, &scales, &terms)) return NULL;
    const Kernels *kernels = find_variant(name);
    Buffers buffers = NULL;
    ArraySpec spec = {"data", 'H', 3, {PLANES, ANY, ANY}, .writable = true};
    RoundJob job = {borrow(&buffers, data, &spec)};
    job.panels = (int)spec.shape[1];
    job.inputs = (int)spec.shape[2] * PLANES / PANEL;
    require(spec.shape[2] % PANEL == 0, "data must hold whole groups of inputs");
    int outputs = job.panels * PANEL;
    job.scales = borrow(&buffers, scales, &(ArraySpec){"scales", 'f', 1, {outputs}, true});
    Py_ssize_t count = (Py_ssize_t)outputs * ceil_div(job.inputs, SLICE);
    job.terms = borrow(&buffers, terms, &(ArraySpec){"terms", 'I', 1, {count}, true});
    if (!PyErr_Occurred() && kernels->round_weights) {
        Py_BEGIN_ALLOW_THREADS;
        for (int panel = 0; panel < job.panels; panel++) kernels->round_weights(&job, panel, 0);
        Py_END_ALLOW_THREADS;
    }
    release_buffers(&buffers);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(kernels->round_weights != NULL);
}

static PyMethodDef functions[] = {
    {"variants", variants, METH_NOARGS, NULL},
    {"encoder_dtype", encoder_dtype, METH_VARARGS, NULL},
    {"round_to_int16", round_to_int16, METH_VARARGS, NULL},
    {"interleave", interleave, METH_VARARGS, NULL},
    {"read_rows", read_rows, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", NULL, -1, functions};

PyMODINIT_FUNC PyInit__kernels(void) {
    PyObject *module = PyModule_Create(&definition);
    PyObject *type = module ? PyType_FromSpec(&transformer_type) : NULL;
    if (!type || PyModule_AddType(module, (PyTypeObject *)type) < 0 ||
        PyModule_AddIntMacro(module, STRIP) < 0 || PyModule_AddIntMacro(module, PANEL) < 0 ||
        PyModule_AddIntMacro(module, GROUP) < 0 || PyModule_AddIntMacro(module, SLICE) < 0 ||
        PyModule_AddIntMacro(module, I16_LENGTH) < 0)
        Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
