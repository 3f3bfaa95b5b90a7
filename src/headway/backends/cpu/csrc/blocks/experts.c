/* A mixture of experts, alone or beside a dense network.
 *
 * Each row makes `top_k` choices. A step's choices are sorted by expert, so that each chosen expert
 * is read once and the others not at all, and one phase runs the same matmul of all those experts.
 * A choice's index in that order is its place, and each place has an output row of its own. A last
 * phase adds up a row's outputs, best expert first, so no sum depends on the other rows.
 */
#include "dense.h"

#include <math.h>
#include <string.h>

enum {
    MAX_EXPERTS = 4096,
    MAX_TOP_K = 64,
    GROUP_ROWS = 128,     /* whose inputs stay in the cache while an expert's weights stream past */
    PANELS_PER_ITEM = 4,  /* with one row, a single panel is too little to be worth claiming */
    ITEMS_PER_THREAD = 4, /* but threads need this many items each to end together */
};

/* Consecutive places whose choices are of one expert. */
typedef struct {
    const Network *expert;
    int first, count;
} Group;

typedef struct {
    Block block;
    int count, top_k, width;
    Linear router;
    enum { SOFTMAX, SIGMOID } scoring;
    const float *selection_bias, *expert_scales; /* (count,), or NULL */
    bool normalise;
    float sum_eps, scale;
    Network *experts;   /* (count,) alike in all but their weights */
    Block *shared;      /* or NULL */
    Linear shared_gate; /* may have no data */

    Rows scores;       /* (max_rows, count) the router's logits, and then the scores */
    Choice *choices;   /* (max_rows, choices_per_row) best first */
    Rows shared_logit; /* (max_rows, 1) */
    Rows shared_out;   /* (max_rows, width) */
    /* These have an entry for each place. */
    Group *groups;
    int32_t *rows; /* the row that made the choice */
    Rows activated, converted, outputs;
} Experts;

/* The shared expert, if there is one, is every row's last choice. */
static int choices_per_row(const Experts *self) { return self->top_k + (self->shared != NULL); }

static Choice *choices_of(const Experts *self, int row) {
    return self->choices + row * choices_per_row(self);
}

static void take_scratch(Block *block, Arena *arena) {
    Experts *self = (Experts *)block;
    int rows = arena->max_rows, places = rows * self->top_k;
    self->scores = take_rows(arena, rows, self->count, false);
    self->choices = take_bytes(arena, (size_t)rows * choices_per_row(self) * sizeof(Choice));
    self->groups = take_bytes(arena, (size_t)places * sizeof(Group));
    self->rows = take_bytes(arena, (size_t)places * sizeof(int32_t));
    self->converted = take_converted(arena, places, self->experts->size);
    /* Quantised down matrices read only the converted rows, so they may overwrite the activated. */
    Arena reused = *arena;
    self->activated = take_activated(self->experts, arena, places);
    if (self->experts->down.weight.type != QUANTISED) reused = *arena;
    self->outputs = take_rows(&reused, places, self->width, false);
    cover(arena, reused);
    if (!self->shared) return;
    self->shared_logit = take_rows(arena, rows, 1, false);
    self->shared_out = take_rows(arena, rows, self->width, false);
    self->shared->take_scratch(self->shared, arena);
}

/* ---- Routing ---- */

static float sigmoid(float x) { return 1 / (1 + expf(-x)); }

static void softmax(float *x, int count) {
    float top = x[0], sum = 0;
    for (int i = 1; i < count; i++) top = x[i] > top ? x[i] : top;
    for (int i = 0; i < count; i++) sum += x[i] = expf(x[i] - top);
    for (int i = 0; i < count; i++) x[i] /= sum;
}

/* Of equal scores, the first wins. NaN wins over all, so that it reaches the row's output. */
static void choose_experts(const Experts *self, Choice *choices, const float *scores) {
    float keys[MAX_TOP_K];
    for (int expert = 0; expert < self->count; expert++) {
        float key = scores[expert] + (self->selection_bias ? self->selection_bias[expert] : 0);
        if (isnan(key)) key = INFINITY;
        if (expert >= self->top_k && key <= keys[self->top_k - 1]) continue;
        int rank = min(expert, self->top_k - 1);
        for (; rank > 0 && key > keys[rank - 1]; rank--) {
            keys[rank] = keys[rank - 1];
            choices[rank] = choices[rank - 1];
        }
        keys[rank] = key;
        choices[rank] = (Choice){expert, scores[expert]};
    }
}

/* An item is one row. */
static void route(const void *job, int row, int thread) {
    const Experts *self = job;
    float *scores = row_at(self->scores, row), sum = 0;
    if (self->scoring == SOFTMAX) softmax(scores, self->count);
    else
        for (int i = 0; i < self->count; i++) scores[i] = sigmoid(scores[i]);

    Choice *choices = choices_of(self, row);
    choose_experts(self, choices, scores);
    for (int k = 0; k < self->top_k; k++) sum += choices[k].weight;
    for (Choice *choice = choices; choice < choices + self->top_k; choice++) {
        if (self->normalise) choice->weight /= sum + self->sum_eps;
        if (self->expert_scales) choice->weight *= self->expert_scales[choice->expert];
        choice->weight *= self->scale;
    }
}

static void run_router(const Experts *self, const Pass *pass, Rows x) {
    run_matmul(pass->model, matmul_of(&self->router, self->scores, x, pass->rows));
    pool_run(pass->model->pool, route, self, pass->rows);
}

/* Gives each choice its place, by a counting sort. Returns the number of groups. */
static int sort_choices(const Experts *self, int rows) {
    int counts[self->count], next_places[self->count];
    memset(counts, 0, sizeof counts);
    for (int row = 0; row < rows; row++)
        for (int k = 0; k < self->top_k; k++) counts[choices_of(self, row)[k].expert]++;

    int groups = 0, place = 0;
    for (int expert = 0; expert < self->count; expert++) {
        next_places[expert] = place;
        for (int left = counts[expert]; left > 0;) {
            int count = min(left, GROUP_ROWS);
            self->groups[groups++] = (Group){&self->experts[expert], place, count};
            place += count;
            left -= count;
        }
    }
    for (int row = 0; row < rows; row++)
        for (int k = 0; k < self->top_k; k++) {
            Choice *choice = &choices_of(self, row)[k];
            place = next_places[choice->expert]++;
            choice->output = row_at(self->outputs, place);
            self->rows[place] = row;
        }
    return groups;
}

/* ---- The experts' matmuls ---- */

/* The same matmul of every group's expert. An item is a few panels of one group. */
typedef struct {
    const Experts *experts;
    Work *matmul;
    NetworkMatmul which;
    int panels, panels_per_item;
    Rows x; /* the step's rows, or for the down matmul, a row for each place */
} GroupedMatmul;

static void multiply_group(const void *argument, int item, int thread) {
    const GroupedMatmul *job = argument;
    const Experts *self = job->experts;
    int items = ceil_div(job->panels, job->panels_per_item),
        first = item % items * job->panels_per_item;
    const Group *group = &self->groups[item / items];
    bool is_down = job->which == DOWN_MATMUL;
    Rows out = rows_from(is_down ? self->outputs : self->activated, group->first);
    Rows x = is_down ? rows_from(job->x, group->first) : job->x;
    Matmul matmul = network_matmul(group->expert, job->which, out, x, group->count);
    matmul.x_rows = is_down ? NULL : self->rows + group->first;
    matmul.block_rows = group->count;
    for (int panel = first; panel < min(first + job->panels_per_item, job->panels); panel++)
        job->matmul(&matmul, panel, thread);
}

static void run_grouped(const Experts *self, const Transformer *model, int groups,
                        NetworkMatmul which, int outputs, Rows x) {
    int panels = outputs / PANEL, share = groups * panels / (ITEMS_PER_THREAD * model->threads);
    int panels_per_item = max(1, min(share, PANELS_PER_ITEM));
    GroupedMatmul job = {self, model->kernels->matmul, which, panels, panels_per_item, x};
    pool_run(model->pool, multiply_group, &job, groups * ceil_div(panels, panels_per_item));
}

static void run_chosen(const Experts *self, const Transformer *model, Rows x, int rows) {
    const Network *first = self->experts; /* the others have its sizes and types */
    const Matrix *gate = &first->gate.weight, *up = &first->up.weight, *down = &first->down.weight;
    bool has_gate = first->gating == SEPARATE;
    int groups = sort_choices(self, rows);
    Rows input = convert_input(model, has_gate ? gate : up, model->scratch.converted, x, rows);
    if (has_gate) {
        run_grouped(self, model, groups, GATE_MATMUL, gate->outputs, input);
        if (!takes_same_input(model, gate, up))
            input = convert_input(model, up, model->scratch.converted, x, rows);
    }
    run_grouped(self, model, groups, UP_MATMUL, up->outputs, input);
    input = convert_input(model, down, self->converted, self->activated, rows * self->top_k);
    run_grouped(self, model, groups, DOWN_MATMUL, down->outputs, input);
}

static void run_shared(const Experts *self, Pass *pass, Rows x) {
    bool is_gated = self->shared_gate.weight.data;
    self->shared->run(self->shared, pass, x, (Output){self->shared_out, false, 1});
    if (is_gated)
        run_matmul(pass->model, matmul_of(&self->shared_gate, self->shared_logit, x, pass->rows));
    for (int row = 0; row < pass->rows; row++)
        choices_of(self, row)[self->top_k] = (Choice){
            .weight = is_gated ? sigmoid(*row_at(self->shared_logit, row)) : 1,
            .output = row_at(self->shared_out, row),
        };
}

/* Runs the experts that `run_router` has chosen, and adds up their outputs. */
static void run_routed(const Experts *self, Pass *pass, Rows x, Output output) {
    if (self->shared) run_shared(self, pass, x);
    run_chosen(self, pass->model, x, pass->rows);
    MixtureJob sum = {output.rows,   output.adds,           output.scale,
                      self->choices, choices_per_row(self), self->width};
    pool_run(pass->model->pool, pass->model->kernels->sum_mixture, &sum, pass->rows);
}

static void run(const Block *block, Pass *pass, Rows x, Output output) {
    run_router((const Experts *)block, pass, x);
    run_routed((const Experts *)block, pass, x, output);
}

/* ---- Reading ---- */

/* Whether the inputs that are converted for `a` also serve `b`. */
static bool are_alike(const Transformer *model, const Network *a, const Network *b) {
    return a->size == b->size && a->gating == b->gating &&
           takes_same_input(model, &a->gate.weight, &b->gate.weight) &&
           takes_same_input(model, &a->up.weight, &b->up.weight) &&
           takes_same_input(model, &a->down.weight, &b->down.weight);
}

static void read_routing(Experts *self, Transformer *model, PyObject *fields) {
    int count = self->count;
    self->top_k = int_field(fields, "top_k", 1, min(count, MAX_TOP_K));
    self->router = read_linear(model, fields, "router", count, model->width);
    self->scoring = choice_field(fields, "scoring", (const char *[]){"softmax", "sigmoid", NULL});
    self->selection_bias = read_vector(model, fields, "selection_bias", count, OPTIONAL);
    self->expert_scales = read_vector(model, fields, "expert_scales", count, OPTIONAL);
    self->normalise = bool_field(fields, "normalise");
    self->sum_eps = float_field(fields, "sum_eps");
    self->scale = float_field(fields, "scale");
}

Block *read_experts(Transformer *model, PyObject *fields) {
    Experts *self = allocate(model, sizeof *self);
    PyObject *experts = field(fields, "experts");
    if (!require(experts && PyTuple_Check(experts) && within(PyTuple_Size(experts), 1, MAX_EXPERTS),
                 "experts must be a tuple of 1 to 4096 networks"))
        return NULL;
    *self = (Experts){{take_scratch, run}, (int)PyTuple_Size(experts), .width = model->width};
    read_routing(self, model, fields);

    self->experts = allocate(model, (size_t)self->count * sizeof(Network));
    for (int i = 0; i < self->count && !PyErr_Occurred(); i++) {
        self->experts[i] = read_network(model, PyTuple_GetItem(experts, i));
        require(are_alike(model, self->experts, &self->experts[i]),
                "the experts of a layer must be alike in size and in type");
    }
    if (PyErr_Occurred()) return NULL;
    /* A phase's items are counted in an int. */
    long long places = (long long)model->max_rows * self->top_k;
    require(places * max(self->width, 2 * self->experts->size) / PANEL < INT32_MAX,
            "max_rows is too large for these experts");

    PyObject *shared = optional_field(fields, "shared");
    if (shared) self->shared = read_dense(model, shared);
    if (optional_field(fields, "shared_gate"))
        self->shared_gate = read_linear(model, fields, "shared_gate", 1, self->width);
    return &self->block;
}

/* ---- Experts beside a dense network ---- */

typedef struct {
    Block block;
    Block *dense;
    Experts *experts;
    Norm dense_after, router_before, experts_before, experts_after;
    Rows normed, dense_out, experts_out; /* (max_rows, width) */
} DenseAndExperts;

static void take_scratch_of_both(Block *block, Arena *arena) {
    DenseAndExperts *self = (DenseAndExperts *)block;
    self->normed = take_rows(arena, arena->max_rows, self->experts->width, false);
    self->dense_out = take_rows(arena, arena->max_rows, self->experts->width, false);
    self->experts_out = take_rows(arena, arena->max_rows, self->experts->width, false);
    self->dense->take_scratch(self->dense, arena);
    take_scratch(&self->experts->block, arena);
}

static void run_both(const Block *block, Pass *pass, Rows x, Output output) {
    const DenseAndExperts *self = (const DenseAndExperts *)block;
    const Transformer *model = pass->model;
    Rows residual = pass->batch->hidden;
    int rows = pass->rows;
    self->dense->run(self->dense, pass, x, (Output){self->dense_out, false, 1});
    run_norm(model, (NormJob){self->router_before, self->normed, residual, .rows = rows});
    run_router(self->experts, pass, self->normed);
    run_norm(model, (NormJob){self->experts_before, self->normed, residual, .rows = rows});
    run_routed(self->experts, pass, self->normed, (Output){self->experts_out, false, 1});

    for (int row = 0; !output.adds && row < rows; row++)
        memset(row_at(output.rows, row), 0, (size_t)model->width * sizeof(float));
    run_norm(model, (NormJob){self->dense_after, output.rows, self->dense_out, .add = true,
                              .scale = output.scale, .rows = rows});
    run_norm(model, (NormJob){self->experts_after, output.rows, self->experts_out, .add = true,
                              .scale = output.scale, .rows = rows});
}

Block *read_dense_and_experts(Transformer *model, PyObject *fields) {
    DenseAndExperts *self = allocate(model, sizeof *self);
    if (!self) return NULL;
    *self = (DenseAndExperts){
        {take_scratch_of_both, run_both},
        .dense = read_dense(model, field(fields, "dense")),
        .experts = (Experts *)read_experts(model, field(fields, "experts")),
        .dense_after = read_rms_norm(model, fields, "dense_after", model->width, REQUIRED),
        .router_before = read_rms_norm(model, fields, "router_before", model->width, REQUIRED),
        .experts_before = read_rms_norm(model, fields, "experts_before", model->width, REQUIRED),
        .experts_after = read_rms_norm(model, fields, "experts_after", model->width, REQUIRED),
    };
    return &self->block;
}
