/* Turns Python's arguments into the kernels' types. As with `borrow`, a mismatch raises, and
 * callers check for that after a run of calls. */
#pragma once

#include "arrays.h"

#include "kernels.h"

enum { MAX_SIZE = 1 << 20, MAX_HEADS = 1024, MAX_ROWS = 1 << 14, MAX_THREADS = 1024 };

extern PyType_Spec decoder_type, encoder_type;

/* Every build of the kernels, best first, and then NULL. */
extern const Kernels *const VARIANTS[];

/* `self->busy` says that a call is using the scratch. */
#define WITHOUT_GIL(self, call)                                                                    \
    if (require(!self->busy, "another thread is using this model")) {                              \
        self->busy = true;                                                                         \
        PyThreadState *state = PyEval_SaveThread();                                                \
        call;                                                                                      \
        PyEval_RestoreThread(state);                                                               \
        self->busy = false;                                                                        \
    }

static inline bool within(long long value, long long low, long long high) {
    return low <= value && value <= high;
}

const Kernels *find_variant(const char *name);
Activation find_activation(const char *name);

const float *borrow_vector(Loans *loans, PyObject *array, const char *name, int size,
                           bool optional);

/* `parts` is a `Packed` of packing.py. `outputs` may be ANY. */
Matrix borrow_matrix(Loans *loans, const Kernels *kernels, PyObject *parts, const char *name,
                     int outputs, int inputs);

/* Borrows float rows of `width` columns. `*rows` is their number, or ANY to learn it. */
Rows borrow_rows(Loans *loans, PyObject *array, const char *name, int *rows, int width);

/* NULL for None. */
const int32_t *borrow_pause_word(Loans *loans, PyObject *array);
