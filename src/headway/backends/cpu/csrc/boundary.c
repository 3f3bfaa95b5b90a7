#include "boundary.h"

#include <string.h>

const Kernels *const VARIANTS[] = {
#if defined(__x86_64__)
    &avx512_bf16_kernels, &avx512_vnni_kernels,
    &avx512_kernels,      &avx2_kernels,
#endif
    &portable_kernels,    NULL,
};

static int index_of(const char *name, const char *const names[], const char *message) {
    for (int i = 0; names[i]; i++)
        if (strcmp(name, names[i]) == 0) return i;
    require(false, message);
    return 0;
}

const Kernels *find_variant(const char *name) {
    for (const Kernels *const *v = VARIANTS; *v; v++)
        if (strcmp(name, (*v)->name) == 0 && (*v)->supported()) return *v;
    require(false, "variant must be one that this CPU can run");
    return NULL;
}

static Type find_type(const char *name) {
    const char *names[] = {"bfloat16", "float16", "float32", "int16", "quantised", NULL};
    return index_of(name, names, "dtype must be bfloat16, float16, float32, int16 or quantised");
}

Activation find_activation(const char *name) {
    return index_of(name, (const char *[]){"silu", "gelu_tanh", "gelu", NULL},
                    "activation must be silu, gelu_tanh or gelu");
}

const float *borrow_vector(Loans *loans, PyObject *array, const char *name, int size,
                           bool optional) {
    return borrow(loans, array, &(Expected){name, 'f', 1, {size}, .optional = optional});
}

static void borrow_scales(Loans *loans, Matrix *w, PyObject *scales, PyObject *steps,
                          const char *name) {
    int panels = w->outputs / PANEL, span = steps == Py_None ? BLOCK : SPAN;
    Expected expected = {name, 'H', 4, {panels, w->inputs / span, ANY, PANEL}};
    w->scales = borrow(loans, scales, &expected);
    w->steps =
        borrow(loans, steps,
               &(Expected){name, 'b', 4, {panels, w->inputs / BLOCK, 2, PANEL}, .optional = true});
    w->has_offsets = expected.shape[2] == 2;
    bool is_known = w->has_offsets ? within(w->bits, 4, 5)
                    : w->steps     ? w->bits == 6
                                   : within(w->bits, 4, 5) || w->bits == 8;
    require(is_known && within(expected.shape[2], 1, 2), "no kernel has this form of quantisation");
    require(w->inputs % span == 0, "a quantised matrix's inputs must be whole blocks");
}

Matrix borrow_matrix(Loans *loans, const Kernels *kernels, PyObject *parts, const char *name,
                     int outputs, int inputs) {
    const char *dtype;
    PyObject *data, *scales, *steps;
    if (!require(PyTuple_Check(parts), "a matrix must be a tuple") ||
        !PyArg_ParseTuple(parts, "sOOO:matrix", &dtype, &data, &scales, &steps))
        return (Matrix){0};

    Matrix w = {.type = find_type(dtype), .inputs = inputs};
    int panels = outputs == ANY ? ANY : ceil_div(outputs, PANEL);
    Expected plain = {
        name, w.type == F32 ? 'f' : 'H', 3, {PLANES, panels, inputs * PANEL / PLANES}};
    Expected words = {name, 'I', 3, {ANY, panels, inputs * PANEL / BLOCK}};
    Expected *expected = w.type == QUANTISED ? &words : &plain;
    w.data = borrow(loans, data, expected);
    require(within(expected->shape[1], 1, MAX_SIZE / 16), "a matrix must have 1 to 2^16 panels");
    w.outputs = (int)expected->shape[1] * PANEL;
    w.bits = (int)words.shape[0];
    if (w.type == QUANTISED) borrow_scales(loans, &w, scales, steps, name);
    if (w.type == I16 && require(kernels->dots_i16, "this variant takes no int16"))
        w.units = borrow_vector(loans, scales, name, w.outputs, false);
    return w;
}

Rows borrow_rows(Loans *loans, PyObject *array, const char *name, int *rows, int width) {
    Expected expected = {name, 'f', 2, {*rows, width}, true};
    float *data = borrow(loans, array, &expected);
    *rows = (int)expected.shape[0];
    return (Rows){data, (size_t)width, false};
}

const int32_t *borrow_pause_word(Loans *loans, PyObject *array) {
    return borrow(loans, array, &(Expected){"pause_word", 'i', 1, {1}, .optional = true});
}
