#include "arrays.h"

#include <stdint.h>

struct Loan {
    Py_buffer view;
    struct Loan *next;
};

static bool matches(const Py_buffer *view, Expected *expected) {
    const char *name = expected->name;
    if (view->format[0] != expected->format || view->format[1] ||
        view->ndim != expected->dimensions) {
        PyErr_Format(PyExc_ValueError,
                     "%s must have format '%c' and %d dimensions; got '%s' and %d", name,
                     expected->format, expected->dimensions, view->format, view->ndim);
        return false;
    }
    for (int axis = 0; axis < view->ndim; axis++) {
        Py_ssize_t size = view->shape[axis], *wanted = &expected->shape[axis];
        if (*wanted == ANY) *wanted = size < INT32_MAX / 32 ? size : INT32_MAX / 32;
        if (size != *wanted) {
            PyErr_Format(PyExc_ValueError, "%s must have size %zd on axis %d; got %zd", name,
                         *wanted, axis, size);
            return false;
        }
    }
    return require((uintptr_t)view->buf % (size_t)view->itemsize == 0, "arrays must be aligned");
}

void *borrow(Loans *loans, PyObject *array, Expected *expected) {
    if (PyErr_Occurred() || (array == Py_None && expected->optional)) return NULL;
    struct Loan *loan = PyMem_Malloc(sizeof *loan);
    if (!loan) return PyErr_NoMemory();
    int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (expected->writable ? PyBUF_WRITABLE : 0);
    if (PyObject_GetBuffer(array, &loan->view, flags) < 0) {
        PyMem_Free(loan);
        return NULL;
    }
    loan->next = *loans;
    *loans = loan;
    return matches(&loan->view, expected) ? loan->view.buf : NULL;
}

void loans_release(Loans *loans) {
    for (struct Loan *loan; (loan = *loans);) {
        *loans = loan->next;
        PyBuffer_Release(&loan->view);
        PyMem_Free(loan);
    }
}

bool require(bool holds, const char *message) {
    if (!holds && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, message);
    return !PyErr_Occurred();
}
