/* Borrows the memory of Python arrays, after checking their type, shape and alignment. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

enum { ANY = -1, MAX_DIMENSIONS = 5 };

/* Arrays that stay alive and in place until loans_release. Starts zeroed. */
typedef struct Loan *Loans;

typedef struct {
    const char *name;
    char format; /* as in the struct module: 'f', 'i', 'H' and so on */
    int dimensions;
    Py_ssize_t shape[MAX_DIMENSIONS]; /* ANY is replaced with the size found */
    bool writable, optional;
} Expected;

/* Returns a C-contiguous array's data, or NULL for an optional None. On any mismatch it raises and
 * returns NULL. It does nothing once an error is raised, so callers check after a run of calls. */
void *borrow(Loans *loans, PyObject *array, Expected *expected);

void loans_release(Loans *loans);

/* Raises ValueError unless `holds` or an error is raised already. Returns whether none is. */
bool require(bool holds, const char *message);
