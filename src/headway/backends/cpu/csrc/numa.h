/* The module's function for machines with several NUMA nodes. _kernels.pyi has its signature. */
#pragma once

#include "arrays.h"

PyObject *interleave(PyObject *module, PyObject *args);
