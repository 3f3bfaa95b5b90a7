/* Reads Python's arguments, and borrows the memory of arrays after checking type, shape and
 * alignment.
 *
 * On a mismatch, each function raises and returns zero or NULL. Once an error is raised they all do
 * nothing, so a caller checks only after a run of calls. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernels.h"

enum { ANY = -1, MAX_DIMENSIONS = 4, MAX_SIZE = 1 << 20 };

static inline bool within(long long value, long long low, long long high) {
    return low <= value && value <= high;
}

/* Raises ValueError unless `holds`. Returns whether no error has been raised so far. */
bool require(bool holds, const char *message);

/* A dict's entry, which must be there. `field` returns a borrowed reference. */
PyObject *field(PyObject *dict, const char *name);
int int_field(PyObject *dict, const char *name, int low, int high);
float float_field(PyObject *dict, const char *name);
/* The index of a string among `choices`, which end with NULL. */
int choice_field(PyObject *dict, const char *name, const char *const choices[]);

/* A list of arrays that stay alive and in place until release_buffers. It starts as NULL. */
typedef struct Buffer *Buffers;

typedef struct {
    const char *name;
    char format; /* as in the struct module: 'f', 'i', 'H' and so on */
    int dimensions;
    Py_ssize_t shape[MAX_DIMENSIONS]; /* ANY is replaced with the size found */
    bool writable, optional;
} ArraySpec;

/* Returns a C-contiguous array's data, or NULL for an optional None. */
void *borrow(Buffers *buffers, PyObject *array, ArraySpec *spec);
void release_buffers(Buffers *buffers);

const float *borrow_vector(Buffers *buffers, PyObject *array, const char *name, int size,
                           bool optional);

/* Borrows writable float rows of `width` columns. `*rows` is their number, or ANY to learn it. */
Rows borrow_rows(Buffers *buffers, PyObject *array, const char *name, int *rows, int width);

/* `packed` is a `PackedMatrix` of packing.py. `outputs` may be ANY. */
Matrix borrow_matrix(Buffers *buffers, PyObject *packed, const char *name, int outputs, int inputs);
