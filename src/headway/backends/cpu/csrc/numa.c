/* Spreads memory over NUMA nodes, with system calls since libnuma is seldom installed. */
#include "numa.h"

#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>

enum { MPOL_DEFAULT = 0, MPOL_INTERLEAVE = 3, MAX_NODES = 1024 };

static bool set_policy(void *memory, size_t size, const int32_t nodes[], int count) {
    unsigned long mask[MAX_NODES / 64] = {0};
    for (int i = 0; i < count; i++)
        if (within(nodes[i], 0, MAX_NODES - 1)) mask[nodes[i] / 64] |= 1ul << nodes[i] % 64;
    int policy;
    return syscall(SYS_get_mempolicy, &policy, NULL, 0l, NULL, 0l) == 0 && policy == MPOL_DEFAULT &&
           syscall(SYS_mbind, memory, size, (long)MPOL_INTERLEAVE, mask, MAX_NODES + 1l, 0l) == 0;
}
#else
static bool set_policy(void *memory, size_t size, const int32_t nodes[], int count) {
    return false;
}
#endif

PyObject *interleave(PyObject *module, PyObject *args) {
    Py_buffer memory;
    PyObject *nodes_array;
    if (!PyArg_ParseTuple(args, "w*O:interleave", &memory, &nodes_array)) return NULL;

    Buffers buffers = NULL;
    ArraySpec spec = {"nodes", 'i', 1, {ANY}};
    const int32_t *nodes = borrow(&buffers, nodes_array, &spec);
    bool is_set = nodes && set_policy(memory.buf, (size_t)memory.len, nodes, (int)spec.shape[0]);
    release_buffers(&buffers);
    PyBuffer_Release(&memory);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(is_set);
}
