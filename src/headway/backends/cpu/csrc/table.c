/* Reads scattered rows of files. One call takes a whole step's, so it waits for the GIL once. */
#include "table.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

/* Returns 0, or an errno. */
static int read_exactly(int file, char *out, size_t size, off_t offset) {
    for (size_t done = 0; done < size;) {
        ssize_t count = pread(file, out + done, size - done, offset + (off_t)done);
        if (count > 0) done += (size_t)count;
        else if (count == 0) return EIO;
        else if (errno != EINTR) return errno;
    }
    return 0;
}

static int read_all(char *out, size_t size, const int32_t *files, const int64_t *offsets,
                    int rows) {
#if defined(POSIX_FADV_WILLNEED)
    /* The disk then fetches the rows side by side, and none of their neighbours. */
    for (int row = 0; row < rows; row++)
        posix_fadvise(files[row], offsets[row], (off_t)size, POSIX_FADV_WILLNEED);
#endif
    int error = 0;
    for (int row = 0; row < rows && !error; row++)
        error = read_exactly(files[row], out + (size_t)row * size, size, offsets[row]);
    return error;
}

PyObject *read_rows(PyObject *module, PyObject *args) {
    PyObject *out_array, *files_array, *offsets_array;
    if (!PyArg_ParseTuple(args, "OOO:read_rows", &out_array, &files_array, &offsets_array))
        return NULL;

    Buffers buffers = NULL;
    ArraySpec spec = {"out", 'B', 2, {ANY, ANY}, .writable = true};
    char *out = borrow(&buffers, out_array, &spec);
    int rows = (int)spec.shape[0];
    const int32_t *files = borrow(&buffers, files_array, &(ArraySpec){"files", 'i', 1, {rows}});
    const int64_t *offsets =
        borrow(&buffers, offsets_array, &(ArraySpec){"offsets", 'l', 1, {rows}});
    if (!PyErr_Occurred()) {
        PyThreadState *state = PyEval_SaveThread();
        int error = read_all(out, (size_t)spec.shape[1], files, offsets, rows);
        PyEval_RestoreThread(state);
        if ((errno = error)) PyErr_SetFromErrno(PyExc_OSError);
    }
    release_buffers(&buffers);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}
