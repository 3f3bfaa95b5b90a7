/* Reads packed weights, and cuts matmuls into items for the thread pool. */
#include "block.h"

/* A block of input rows stays in a core's L2 cache while the weights stream past it. */
enum { ROW_BLOCK_BYTES = 256 << 10 };
/* Fetching and decoding a panel takes about as long as multiplying this many rows by it. */
enum { PANEL_COST_IN_ROWS = 12 };

static void read_type(Matrix *w, PyObject *dtype) {
    static const char *const types[] = {"bfloat16", "float16", "float32", "int16", NULL};
    w->type = QUANTISED;
    for (int i = 0; i < NUM_ENCODINGS && PyUnicode_Check(dtype); i++) {
        w->encoding = i;
        if (PyUnicode_CompareWithASCIIString(dtype, ENCODINGS[i].name) == 0) return;
    }
    w->type = choose(dtype, "dtype", types);
}

/* `packed` is a `PackedMatrix` of packing.py. `outputs` may be ANY. */
static Matrix borrow_matrix(Buffers *buffers, PyObject *packed, const char *name, int outputs,
                            int inputs) {
    PyObject *dtype, *data, *scales, *grid, *terms = Py_None;
    if (!require(packed && PyTuple_Check(packed), "a matrix must be a tuple") ||
        !PyArg_ParseTuple(packed, "OOOO|O:matrix", &dtype, &data, &scales, &grid, &terms))
        return (Matrix){0};

    Matrix w = {.inputs = inputs};
    read_type(&w, dtype);
    int panels = outputs == ANY ? ANY : ceil_div(outputs, PANEL);
    ArraySpec spec = {
        name, w.type == F32 ? 'f' : 'H', 3, {PLANES, panels, inputs * PANEL / PLANES}};
    if (w.type == QUANTISED) {
        require(inputs % ENCODINGS[w.encoding].weights == 0,
                "a quantised matrix's inputs must be whole blocks");
        spec = (ArraySpec){name, 'B', 3, {PANEL / STRIP, panels, (Py_ssize_t)strip_bytes(&w)}};
        int size = ENCODINGS[w.encoding].grid_size;
        if (size) w.grid = borrow(buffers, grid, &(ArraySpec){"grid", 'I', 1, {size + size / 2}});
    }
    w.data = borrow(buffers, data, &spec);
    require(within(spec.shape[1], 1, 1 << 16), "a matrix must have 1 to 2^16 panels");
    w.outputs = (int)spec.shape[1] * PANEL;
    if (w.type == I16) {
        w.i16_scales = borrow_vector(buffers, scales, name, w.outputs, false);
        Py_ssize_t count = (Py_ssize_t)w.outputs * ceil_div(inputs, SLICE);
        w.i16_terms = borrow(buffers, terms, &(ArraySpec){name, 'I', 1, {count}, .optional = true});
    }
    return w;
}

Linear linear_from(Transformer *model, PyObject *fields, const char *name, int outputs,
                   int inputs) {
    Matrix weight = borrow_matrix(&model->buffers, field(fields, "weight"), name, outputs, inputs);
    require(weight.type != I16 || model->kernels->round_weights, "this variant takes no int16");
    model->all_bf16 &= weight.type == BF16;
    model->widest_input = max(model->widest_input, inputs);
    PyObject *bias = field(fields, "bias");
    return (Linear){weight, borrow_vector(&model->buffers, bias, name, weight.outputs, true)};
}

Linear read_linear(Transformer *model, PyObject *block, const char *name, int outputs, int inputs) {
    return linear_from(model, field(block, name), name, outputs, inputs);
}

Projection read_projection(Transformer *model, PyObject *block, const char *name, int count,
                           const int outputs[], int inputs) {
    Projection projection = {.count = count};
    PyObject *parts = field(block, name);
    if (!require(parts && PyTuple_Check(parts) && PyTuple_Size(parts) == count,
                 "a projection must be a tuple with a matrix for each of its parts"))
        return (Projection){0};
    for (int i = 0; i < count; i++) {
        projection.parts[i] =
            linear_from(model, PyTuple_GetItem(parts, i), name, outputs[i], inputs);
        projection.columns[i] = projection.width;
        projection.width += projection.parts[i].weight.outputs;
    }
    return projection;
}

Matmul matmul_of(const Linear *linear, Rows out, Rows x, int rows) {
    return (Matmul){out, x, &linear->weight, linear->bias, STORE, .scale = 1, .rows = rows};
}

bool takes_same_input(const Transformer *model, const Matrix *a, const Matrix *b) {
    if (a->type != QUANTISED || b->type != QUANTISED) return a->type == b->type;
    return model->kernels->converts_for(a, b);
}

Rows take_converted(Arena *arena, int rows, int inputs) {
    return take_rows(arena, rows, max(inputs, SLICE / 2), true); /* int16 rows are whole slices */
}

Rows convert_input(const Transformer *model, const Matrix *w, Rows out, Rows x, int rows) {
    bool narrows = w->type == BF16 && model->kernels->narrows && !x.narrow;
    if (w->type != QUANTISED && w->type != I16 && !narrows) return x;
    if (w->type == QUANTISED) { /* close together, so that a block of rows lies in few pages */
        int lines = ceil_div(model->kernels->converted_bytes(w), 64);
        out.stride = (size_t)(lines | 1) * 64 / sizeof(float);
    }
    if (w->type == I16) {
        out.stride = SLICE_STRIDE;
        out.slice_stride = out.stride * (size_t)rows;
    }
    ConvertJob job = {out, x, w};
    run_by_rows(model, model->kernels->convert, &job, rows);
    return job.out;
}

/* The most rows that should pass a panel of weights together. */
static int most_block_rows(const Transformer *model, const Matmul *job) {
    if (job->w->type == I16) return I16_BLOCK_ROWS;
    int fitting = ROW_BLOCK_BYTES / (job->w->inputs * (job->x.narrow ? 2 : 4));
    if (job->w->type == QUANTISED) return max(2, fitting / ROWS_PER_DECODE) * ROWS_PER_DECODE;
    return max(4 * model->kernels->tile_rows, fitting);
}

/* Cuts the converted input into blocks of rows, and returns the number of items. `panels` counts
 * all of the phase's.
 *
 * More blocks read and decode the weights more often, but leave fewer threads idle at the end of a
 * short phase. This takes the cut with which the busiest thread ends soonest. */
static int cut_items(const Transformer *model, Matmul *job, int panels) {
    int tile = model->kernels->tile_rows, tiles = ceil_div(job->rows, tile);
    int64_t soonest = INT64_MAX;
    int blocks = ceil_div(tiles, most_block_rows(model, job) / tile);
    for (int block_tiles = ceil_div(tiles, blocks); block_tiles > 0; block_tiles /= 2) {
        int rounds = ceil_div(ceil_div(tiles, block_tiles) * panels, model->threads);
        int64_t time = (int64_t)rounds * (block_tiles * tile + PANEL_COST_IN_ROWS);
        if (time < soonest) soonest = time, job->block_rows = block_tiles * tile;
    }
    return ceil_div(job->rows, job->block_rows) * (job->w->outputs / PANEL);
}

void run_matmul(const Transformer *model, Matmul job) {
    if (job.rows == 0) return;
    job.x = convert_input(model, job.w, model->scratch.converted, job.x, job.rows);
    int items = cut_items(model, &job, job.w->outputs / PANEL);
    pool_run(model->pool, model->kernels->matmul, &job, items);
}

void run_output(const Pass *pass, const Linear *linear, Rows x, Output output) {
    Matmul job = matmul_of(linear, output.rows, x, pass->rows);
    job.epilogue = output.adds ? ADD : STORE;
    job.scale = output.scale;
    run_matmul(pass->model, job);
}

/* Several matmuls that make one phase. */
typedef struct {
    Work *matmul;
    Matmul jobs[MAX_PARTS];
    int items[MAX_PARTS];
} MatmulGroup;

static void run_group_item(const void *argument, int item, int thread) {
    const MatmulGroup *group = argument;
    int part = 0;
    while (item >= group->items[part]) item -= group->items[part++];
    group->matmul(&group->jobs[part], item, thread);
}

void run_projection(const Pass *pass, const Projection *projection, Rows out, Rows x) {
    const Transformer *model = pass->model;
    const Linear *parts = projection->parts;
    for (int next = 0; pass->rows && next < projection->count;) {
        const Matrix *first = &parts[next].weight;
        Rows input = convert_input(model, first, model->scratch.converted, x, pass->rows);
        MatmulGroup group = {model->kernels->matmul};
        int items = 0;
        for (; next < projection->count && takes_same_input(model, first, &parts[next].weight);
             next++) {
            group.jobs[next] =
                matmul_of(&parts[next], part_of(projection, out, next), input, pass->rows);
            items += group.items[next] =
                cut_items(model, &group.jobs[next], projection->width / PANEL);
        }
        pool_run(model->pool, run_group_item, &group, items);
    }
}
