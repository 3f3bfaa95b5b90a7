/* The extension module. _kernels.pyi has the signatures. */
#include "boundary.h"

static PyObject *variants(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    PyObject *names = PyList_New(0);
    for (const Kernels *const *v = VARIANTS; names && *v; v++) {
        if (!(*v)->supported()) continue;
        PyObject *name = PyUnicode_FromString((*v)->name);
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static bool add_type(PyObject *module, PyType_Spec *spec) {
    PyObject *type = PyType_FromSpec(spec);
    bool added = type && PyModule_AddType(module, (PyTypeObject *)type) == 0;
    Py_XDECREF(type);
    return added;
}

static PyObject *quickest_dtype(PyObject *module, PyObject *args) {
    (void)module;
    const char *name;
    const Kernels *kernels = PyArg_ParseTuple(args, "s", &name) ? find_variant(name) : NULL;
    if (!kernels) return NULL;
    return PyUnicode_FromString(kernels->narrows    ? "bfloat16"
                                : kernels->dots_i16 ? "int16"
                                                    : "float16");
}

static PyMethodDef functions[] = {
    {"variants", variants, METH_NOARGS, NULL},
    {"quickest_dtype", quickest_dtype, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_kernels",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__kernels(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module &&
        (!add_type(module, &decoder_type) || !add_type(module, &encoder_type) ||
         PyModule_AddIntMacro(module, STRIP) < 0 || PyModule_AddIntMacro(module, PANEL) < 0 ||
         PyModule_AddIntMacro(module, GROUP) < 0 || PyModule_AddIntMacro(module, I16_LENGTH) < 0))
        Py_CLEAR(module);
    return module;
}
