#include "convolution.h"

enum { MAX_DILATION = 16 };

static Rows read_slots(Transformer *model, PyObject *array, int values) {
    int slots = ANY;
    Rows state = borrow_rows(&model->buffers, array, "state", &slots, values);
    require(slots > 0, "a recurrent state must have a slot");
    require((uintptr_t)state.data % 64 == 0, "a recurrent state must start on a cache line");
    model->state_slots = model->state_slots ? min(model->state_slots, slots) : slots;
    return state;
}

Convolution read_convolution(Transformer *model, PyObject *fields, int channels, int more) {
    if (!require(channels <= MAX_SIZE, "a convolution must have at most 2^20 channels"))
        return (Convolution){0};
    Convolution conv = {channels};
    conv.taps = int_field(fields, "taps", 2, MAX_TAPS);
    conv.dilation = int_field(fields, "dilation", 1, MAX_DILATION);
    ArraySpec weights = {"conv", 'f', 2, {conv.taps, channels}};
    conv.weights = borrow(&model->buffers, field(fields, "weights"), &weights);
    conv.zeros = allocate(model, (size_t)channels * sizeof(float));
    conv.history =
        read_slots(model, field(fields, "state"), history_length(&conv) * channels + more);
    return conv;
}

void run_convolution(const Pass *pass, ConvolutionJob job) {
    job.slots = slots_of(pass->batch);
    int items = pass->batch->sequences * ceil_div(job.conv->channels, CHANNELS_PER_ITEM);
    pool_run(pass->model->pool, pass->model->kernels->convolve, &job, items);
}
