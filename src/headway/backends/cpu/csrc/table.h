/* The module's function for tables that stay on disk. _kernels.pyi has its signature. */
#pragma once

#include "arrays.h"

PyObject *read_rows(PyObject *module, PyObject *args);
