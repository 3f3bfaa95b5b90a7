#include "boundary.h"

#include <string.h>

const Kernels *const VARIANTS[] = {
#if defined(__x86_64__)
    &avx512_bf16_kernels, &avx512_kernels,
    &avx2_kernels,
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

Type find_type(const char *name) {
    return index_of(name, (const char *[]){"bfloat16", "float16", "float32", "int16", NULL},
                    "dtype must be bfloat16, float16, float32 or int16");
}

Activation find_activation(const char *name) {
    return index_of(name, (const char *[]){"silu", "gelu_tanh", "gelu", NULL},
                    "activation must be silu, gelu_tanh or gelu");
}

const float *borrow_vector(Loans *loans, PyObject *array, const char *name, int size,
                           bool optional) {
    return borrow(loans, array, &(Expected){name, 'f', 1, {size}, .optional = optional});
}

Matrix borrow_matrix(Loans *loans, Type type, PyObject *array, const char *name, int outputs,
                     int inputs) {
    int panels = outputs == ANY ? ANY : ceil_div(outputs, PANEL);
    Expected expected = {
        name, type == F32 ? 'f' : 'H', 3, {PLANES, panels, inputs * PANEL / PLANES}};
    const char *data = borrow(loans, array, &expected);
    require(within(expected.shape[1], 1, MAX_SIZE / 16), "a matrix must have 1 to 2^16 panels");
    return (Matrix){data, type, (int)expected.shape[1] * PANEL, inputs};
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
