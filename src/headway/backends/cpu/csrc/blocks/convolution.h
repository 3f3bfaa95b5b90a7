/* The causal convolution, as a step of the blocks that have one. */
#pragma once

#include "../block.h"

/* Reads the dict that `pack_convolution` makes. Each slot holds the convolution's history, and then
 * `more` floats of the caller's own. Both `channels` and `more` are multiples of STRIP. */
Convolution read_convolution(Transformer *model, PyObject *fields, int channels, int more);

static inline SlotTable slots_of(const Batch *batch) {
    return (SlotTable){batch->starts, batch->counts, batch->read_slots, batch->write_slots};
}

/* Needs all of the batch's rows, so it comes before `drop_unread_rows`. Fills in `job.slots`. */
void run_convolution(const Pass *pass, ConvolutionJob job);
