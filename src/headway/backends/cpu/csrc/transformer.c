/* The layer loop. */
#include "block.h"

#include <string.h>

/* Normalises the residual stream in place, if there is a norm. */
static void normalise_residual(Pass *pass, Norm norm) {
    Rows hidden = pass->input = pass->batch->hidden, copy = pass->model->scratch.normed;
    if (norm.kind == NO_NORM) return;
    run_norm(pass->model, (NormJob){norm, hidden, hidden, .copy = copy, .rows = pass->rows});
    if (copy.narrow) pass->input = copy;
}

static void run_branch(Pass *pass, const Branch *branch) {
    const Transformer *model = pass->model;
    Rows hidden = pass->batch->hidden, x = pass->input;
    if (branch->before.kind != NO_NORM) {
        x = model->scratch.normed;
        run_norm(model, (NormJob){branch->before, x, hidden, .rows = pass->rows});
    }
    if (branch->after.kind == NO_NORM) {
        branch->block->run(branch->block, pass, x, (Output){hidden, true, branch->scale});
    } else {
        Rows y = model->scratch.output;
        branch->block->run(branch->block, pass, x, (Output){y, false, 1});
        run_norm(model, (NormJob){branch->after, hidden, y, .add = true, .scale = branch->scale,
                                  .rows = pass->rows});
    }
    normalise_residual(pass, branch->after_sum);
}

static void run_embedding(Pass *pass) {
    const Transformer *model = pass->model;
    const Block *per_layer = model->per_layer_embedding;
    if (model->input.weight.data) {
        Rows hidden = pass->batch->hidden, x = columns_from(hidden, model->width);
        run_matmul(model, matmul_of(&model->input, hidden, x, pass->rows));
    }
    normalise_residual(pass, model->embedding_norm);
    if (per_layer) per_layer->run(per_layer, pass, pass->input, (Output){0});
}

static void run_layer(Pass *pass, const Layer *layer) {
    for (int i = 0; i < layer->count && pass->rows; i++) run_branch(pass, &layer->branches[i]);
    if (layer->output_scale == 1) return;
    const Transformer *model = pass->model;
    Rows hidden = pass->input = pass->batch->hidden;
    int width = model->streams * model->width;
    run_elementwise(model, (ElementwiseJob){SCALE, hidden, pass->rows, width, layer->output_scale});
}

/* Moves the output rows back to their places. A batch that stops early then has one layout,
 * whether or not it has dropped rows, so the caller can still remove sequences from it. */
static void restore_output_rows(const Pass *pass) {
    const Batch *batch = pass->batch;
    if (pass->rows == batch->rows) return;
    for (int kept = pass->rows - 1; kept >= 0; kept--)
        memmove(row_at(batch->hidden, batch->output_rows[kept]), row_at(batch->hidden, kept),
                (size_t)pass->model->columns * sizeof(float));
}

static bool should_pause(const Batch *batch) {
    return batch->pause_word &&
           __atomic_load_n(batch->pause_word, __ATOMIC_RELAXED) < batch->pause_below;
}

int transformer_run(const Transformer *model, const Batch *batch, int first, int end) {
    pool_wake(model->pool);
    RowInfo *info = model->scratch.row_info;
    for (int s = 0; s < batch->sequences; s++) {
        int last = batch->starts[s] + batch->counts[s] - 1;
        for (int position = batch->starts[s]; position <= last; position++)
            *info++ = (RowInfo){s, position, last};
    }

    Pass pass = {model, batch, batch->rows, .input = batch->hidden};
    int index = first;
    for (; index < end && !should_pause(batch); index++) {
        if (index == 0) run_embedding(&pass);
        pass.drops_rows = index == max(first, model->last_stateful_layer);
        run_layer(&pass, &model->layers[index]);
    }
    if (index < model->num_layers) restore_output_rows(&pass);
    pool_sleep(model->pool);
    return index;
}

/* With all rows in one block, a matmul's first items are its first panels. */
static void run_first_outputs(const Transformer *model, Matmul job, int outputs) {
    job.x = convert_input(model, job.w, model->scratch.converted, job.x, job.rows);
    job.block_rows = job.rows;
    pool_run(model->pool, model->kernels->matmul, &job, job.rows ? outputs / PANEL : 0);
}

void transformer_logits(const Transformer *model, Rows logits, Rows hidden, int rows, int outputs) {
    Rows normed = model->scratch.normed;
    pool_wake(model->pool);
    const Block *mix = model->final_mix;
    if (mix) mix->run(mix, &(Pass){model, .rows = rows}, hidden, (Output){normed});
    else run_norm(model, (NormJob){model->final_norm, normed, hidden, .rows = rows});
    Matmul head = matmul_of(&model->head, logits, normed, rows);
    head.scale = model->logit_scale;
    if (outputs < head.w->outputs) run_first_outputs(model, head, outputs);
    else run_matmul(model, head);
    if (model->softcap)
        run_elementwise(model, (ElementwiseJob){SOFT_CAP, logits, rows, outputs, model->softcap});
    pool_sleep(model->pool);
}

void transformer_sample(const Transformer *model, const SampleJob *job, int rows) {
    if (rows > 1) pool_wake(model->pool);
    pool_run(model->pool, model->kernels->sample, job, rows);
    pool_sleep(model->pool);
}
