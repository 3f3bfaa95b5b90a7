#include "block.h"

#include <string.h>

void *take_bytes(Arena *arena, size_t size) {
    void *bytes = arena->base ? arena->base + arena->used : NULL;
    arena->used += (size + 63) / 64 * 64;
    return bytes;
}

Rows take_rows(Arena *arena, int rows, int columns, bool narrow) {
    /* An odd number of cache lines, so that the rows of a tile fall in different cache sets. */
    size_t stride = (size_t)(round_up(columns, PANEL) + STRIP);
    return (Rows){take_bytes(arena, (size_t)rows * stride * sizeof(float)), stride, narrow};
}

void *allocate(Transformer *model, size_t size) {
    PyObject *bytes =
        PyErr_Occurred() ? NULL : PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)size);
    void *data = borrow(&model->buffers, bytes, &(ArraySpec){"memory", 'B', 1, {(Py_ssize_t)size}});
    Py_XDECREF(bytes);
    return data ? memset(data, 0, size) : NULL;
}

const float *read_vector(Transformer *model, PyObject *block, const char *name, int size,
                         Presence presence) {
    return borrow_vector(&model->buffers, field(block, name), name, size, presence == OPTIONAL);
}

Norm read_norm(Transformer *model, PyObject *block, const char *name, int width) {
    PyObject *fields = field(block, name);
    if (fields == Py_None) return (Norm){NO_NORM};
    Norm norm = {RMS_NORM + choice_field(fields, "kind", (const char *[]){"rms", "layer", NULL})};
    norm.eps = float_field(fields, "eps");
    norm.gain = borrow_vector(&model->buffers, field(fields, "weight"), name, width, false);
    if (norm.kind == LAYER_NORM) {
        require(model->hidden_size == model->width,
                "with a layer norm, hidden_size must be a multiple of 32");
        norm.bias = borrow_vector(&model->buffers, field(fields, "bias"), name, width, false);
    }
    return norm;
}

Norm read_rms_norm(Transformer *model, PyObject *block, const char *name, int width,
                   Presence presence) {
    Norm norm = read_norm(model, block, name, width);
    bool is_left_out = presence == OPTIONAL && norm.kind == NO_NORM;
    if (!PyErr_Occurred() && norm.kind != RMS_NORM && !is_left_out)
        PyErr_Format(PyExc_ValueError, "%s must be an RMS norm", name);
    return norm;
}

/* A kernel's rows, a few to an item. */
typedef struct {
    Work *kernel;
    const void *job;
    int rows, rows_per_item;
} RowItems;

static void run_rows(const void *argument, int item, int thread) {
    const RowItems all = *(const RowItems *)argument;
    int first = item * all.rows_per_item;
    for (int row = first; row < min(first + all.rows_per_item, all.rows); row++)
        all.kernel(all.job, row, thread);
}

void run_by_rows(const Transformer *model, Work *kernel, const void *job, int rows) {
    enum { FEW = 4 }; /* rows that one thread runs sooner than several can share them */
    int rows_per_item = rows <= FEW ? FEW : min(FEW, ceil_div(rows, model->threads));
    RowItems all = {kernel, job, rows, rows_per_item};
    pool_run(model->pool, run_rows, &all, ceil_div(rows, rows_per_item));
}

void run_norm(const Transformer *model, NormJob job) {
    if (!job.size) job.size = model->hidden_size, job.width = model->width;
    run_by_rows(model, model->kernels->norm, &job, job.rows);
}

typedef struct {
    Work *kernel;
    NormJob first; /* of the first group */
    int groups;
    GroupGains gains;
} GroupedNorm;

static void run_grouped_norm_item(const void *argument, int row, int thread) {
    const GroupedNorm *all = argument;
    NormJob job = all->first;
    for (int group = 0; group < all->groups; group++) {
        all->kernel(&job, row, thread);
        job.out = columns_from(job.out, job.width);
        job.x = columns_from(job.x, job.width);
        if (all->gains == GAIN_PER_GROUP) job.norm.gain += job.width;
    }
}

void run_grouped_norm(const Transformer *model, NormJob job, int groups, GroupGains gains) {
    GroupedNorm all = {model->kernels->norm, job, groups, gains};
    run_by_rows(model, run_grouped_norm_item, &all, job.rows);
}

void run_elementwise(const Transformer *model, ElementwiseJob job) {
    run_by_rows(model, model->kernels->elementwise, &job, job.rows);
}

void keep_output_rows(const Batch *batch, Rows rows, int columns) {
    for (int kept = 0; kept < batch->outputs; kept++)
        memmove(row_at(rows, kept), row_at(rows, batch->output_rows[kept]),
                (size_t)columns * sizeof(float));
}

void drop_unread_rows(Pass *pass, Rows mixed, int columns) {
    const Batch *batch = pass->batch;
    if (!pass->drops_rows || !batch->output_rows) return;
    keep_output_rows(batch, batch->hidden, pass->model->columns);
    keep_output_rows(batch, mixed, columns);
    RowInfo *info = pass->model->scratch.row_info;
    for (int kept = 0; kept < batch->outputs; kept++) info[kept] = info[batch->output_rows[kept]];
    pass->rows = batch->outputs;
    pass->frequencies = NULL; /* the rotations are those of the old rows */
}
