/* The causal convolution. Inputs from before the batch come from the history as they were stored,
 * so a result does not depend on where its sequence was cut. */
#pragma once

/* The input of `row`, which may be a row that the sequence had before this batch. */
INLINE const float *input_at(const Convolution *conv, Rows x, SequenceRows sequence, int row) {
    if (row >= sequence.first) return row_at(x, row);
    if (sequence.read_slot < 0) return conv->zeros;
    int index = history_length(conv) - (sequence.first - row);
    return row_at(conv->history, sequence.read_slot) + index * conv->channels;
}

INLINE void convolve_taps(int taps, float *out, const Convolution *conv, Rows x,
                          SequenceRows sequence, int row, int first, int count, bool has_silu) {
    const float *inputs[MAX_TAPS], *weights = conv->weights + first;
    const int channels = conv->channels;
    for (int t = 0; t < taps; t++)
        inputs[t] = input_at(conv, x, sequence, row - (taps - 1 - t) * conv->dilation) + first;
    for (int c = 0; c < count; c += LANES) {
        vec sum = splat(0);
        for (int t = 0; t < taps; t++)
            sum = multiply_add(load(inputs[t] + c), load(weights + t * channels + c), sum);
        store(out + c, has_silu ? activate(SILU, sum) : sum);
    }
}

/* Writes `count` channels of one row's result, from channel `first` on, to the start of `out`. */
INLINE void convolve_row(float *out, const Convolution *conv, Rows x, SequenceRows sequence,
                         int row, int first, int count, bool has_silu) {
    /* Four taps are the usual number, and a constant keeps their pointers in registers. */
    if (conv->taps == 4) convolve_taps(4, out, conv, x, sequence, row, first, count, has_silu);
    else convolve_taps(conv->taps, out, conv, x, sequence, row, first, count, has_silu);
}

/* Stores these channels of the history after each of the sequence's rows that names a slot. The
 * caller must then call `finish_uncached_stores`. */
static void store_history(const Convolution *conv, Rows x, SequenceRows sequence, int first,
                          int count) {
    for (int row = sequence.first, length = history_length(conv); row < sequence.end; row++) {
        int slot = sequence.write_slots[row];
        for (int i = 0; slot >= 0 && i < length; i++) {
            float *to = row_at(conv->history, slot) + i * conv->channels + first;
            const float *from = input_at(conv, x, sequence, row + 1 - length + i) + first;
            for (int c = 0; c < count; c += LANES) store_uncached(to + c, load(from + c));
        }
    }
}

static void convolve(const void *argument, int item, int thread) {
    const ConvolutionJob job = *(const ConvolutionJob *)argument;
    int ranges = ceil_div(job.conv->channels, CHANNELS_PER_ITEM);
    int first = item % ranges * CHANNELS_PER_ITEM;
    int count = min(CHANNELS_PER_ITEM, job.conv->channels - first);
    SequenceRows sequence = rows_of(job.slots, item / ranges);
    for (int row = sequence.first; row < sequence.end; row++) {
        float *x = row_at(job.x, row);
        for (int c = first; job.input_gate.data && c < first + count; c += LANES)
            store(x + c, load(x + c) * load(row_at(job.input_gate, row) + c));
        _Alignas(64) float result[CHANNELS_PER_ITEM];
        convolve_row(result, job.conv, job.x, sequence, row, first, count, job.has_silu);
        for (int c = 0; c < count; c += LANES) {
            vec y = load(result + c);
            if (job.output_gate.data) y *= load(row_at(job.output_gate, row) + first + c);
            put(job.out, row, first + c, y);
        }
    }
    store_history(job.conv, job.x, sequence, first, count);
    finish_uncached_stores();
}
