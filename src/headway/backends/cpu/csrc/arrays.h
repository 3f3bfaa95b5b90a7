/* Reads Python's arguments and borrows the memory of arrays after checking type,
 * shape and alignment.
 *
 * On a mismatch, each function raises and returns zero or NULL. Once an error is raised they all do
 * nothing, so a caller checks only after a run of calls. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "rows.h"

enum { ANY = -1, MAX_DIMENSIONS = 4, MAX_SIZE = 1 << 20 };

static inline bool within(long long value, long long low, long long high) {
    return low <= value && value <= high;
}

/* Raises ValueError unless `holds`. Returns whether no error has been raised so far. */
static inline bool require(bool holds, const char *message) {
    if (!holds && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, message);
    return !PyErr_Occurred();
}

/* A borrowed reference to a dict's entry, which must be there. */
static inline PyObject *field(PyObject *dict, const char *name) {
    if (PyErr_Occurred()) return NULL;
    PyObject *value = PyDict_Check(dict) ? PyDict_GetItemString(dict, name) : NULL;
    return value ? value : PyErr_Format(PyExc_ValueError, "expected a dict with %s", name);
}

/* NULL if the entry is None or is not there. */
static inline PyObject *optional_field(PyObject *dict, const char *name) {
    if (PyErr_Occurred() || !PyDict_Check(dict)) return NULL;
    PyObject *value = PyDict_GetItemString(dict, name);
    return value == Py_None ? NULL : value;
}

static inline int int_field(PyObject *dict, const char *name, int low, int high) {
    PyObject *value = field(dict, name);
    long long number = value ? PyLong_AsLongLong(value) : 0;
    if (!PyErr_Occurred() && !within(number, low, high))
        PyErr_Format(PyExc_ValueError, "%s must be from %d to %d; got %R", name, low, high, value);
    return PyErr_Occurred() ? 0 : (int)number;
}

/* A positive multiple of `step`. */
static inline int multiple_field(PyObject *dict, const char *name, int step, int high) {
    int number = int_field(dict, name, step, high);
    if (number % step == 0) return number;
    PyErr_Format(PyExc_ValueError, "%s must be a multiple of %d; got %d", name, step, number);
    return 0;
}

/* An entry that is None or is not there is `low`. */
static inline int optional_int_field(PyObject *dict, const char *name, int low, int high) {
    return optional_field(dict, name) ? int_field(dict, name, low, high) : low;
}

static inline bool bool_field(PyObject *dict, const char *name) {
    return int_field(dict, name, false, true);
}

static inline float float_field(PyObject *dict, const char *name) {
    PyObject *value = field(dict, name);
    return value ? (float)PyFloat_AsDouble(value) : 0;
}

/* The index of a string among `choices`, which end with NULL. */
static inline int choose(PyObject *value, const char *name, const char *const choices[]) {
    if (PyErr_Occurred()) return 0;
    for (int i = 0; choices[i] && PyUnicode_Check(value); i++)
        if (PyUnicode_CompareWithASCIIString(value, choices[i]) == 0) return i;
    PyErr_Format(PyExc_ValueError, "the kernels have no %s %R", name, value);
    return 0;
}

static inline int choice_field(PyObject *dict, const char *name, const char *const choices[]) {
    return choose(field(dict, name), name, choices);
}

/* A list of arrays that stay alive and in place until release_buffers. It starts as NULL. */
typedef struct Buffer {
    Py_buffer view;
    struct Buffer *next;
} *Buffers;

typedef struct {
    const char *name;
    char format; /* as in the struct module: 'f', 'i', 'H' and so on */
    int dimensions;
    Py_ssize_t shape[MAX_DIMENSIONS]; /* ANY is replaced with the size found */
    bool writable, optional;
} ArraySpec;

static inline bool matches(const Py_buffer *view, ArraySpec *spec) {
    if (view->format[0] != spec->format || view->format[1] || view->ndim != spec->dimensions) {
        PyErr_Format(PyExc_ValueError,
                     "%s must have format '%c' and %d dimensions; got '%s' and %d", spec->name,
                     spec->format, spec->dimensions, view->format, view->ndim);
        return false;
    }
    for (int axis = 0; axis < view->ndim; axis++) {
        Py_ssize_t size = view->shape[axis], *wanted = &spec->shape[axis];
        /* The cap keeps a size times PANEL within an int. */
        if (*wanted == ANY) *wanted = size < INT32_MAX / PANEL ? size : INT32_MAX / PANEL;
        if (size != *wanted) {
            PyErr_Format(PyExc_ValueError, "%s must have size %zd on axis %d; got %zd", spec->name,
                         *wanted, axis, size);
            return false;
        }
    }
    return require((uintptr_t)view->buf % (size_t)view->itemsize == 0, "arrays must be aligned");
}

/* Returns a C-contiguous array's data, or NULL for an optional None. */
static inline void *borrow(Buffers *buffers, PyObject *array, ArraySpec *spec) {
    if (PyErr_Occurred() || (array == Py_None && spec->optional)) return NULL;
    struct Buffer *buffer = PyMem_Malloc(sizeof *buffer);
    if (!buffer) return PyErr_NoMemory();
    int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (spec->writable ? PyBUF_WRITABLE : 0);
    if (PyObject_GetBuffer(array, &buffer->view, flags) < 0) {
        PyMem_Free(buffer);
        return NULL;
    }
    buffer->next = *buffers;
    *buffers = buffer;
    return matches(&buffer->view, spec) ? buffer->view.buf : NULL;
}

static inline void release_buffers(Buffers *buffers) {
    for (struct Buffer *buffer; (buffer = *buffers);) {
        *buffers = buffer->next;
        PyBuffer_Release(&buffer->view);
        PyMem_Free(buffer);
    }
}

static inline const float *borrow_vector(Buffers *buffers, PyObject *array, const char *name,
                                         int size, bool optional) {
    return borrow(buffers, array, &(ArraySpec){name, 'f', 1, {size}, .optional = optional});
}

/* Borrows writable float rows of `width` columns. `*rows` is their number, or ANY to learn it. */
static inline Rows borrow_rows(Buffers *buffers, PyObject *array, const char *name, int *rows,
                               int width) {
    ArraySpec spec = {name, 'f', 2, {*rows, width}, .writable = true};
    float *data = borrow(buffers, array, &spec);
    *rows = (int)spec.shape[0];
    return (Rows){data, (size_t)width, false};
}
