/* The job of the kernels that work on several residual streams. */
#pragma once

#include "../rows.h"

/* Each of `streams` and `gates` is `count` runs of `width` columns, unless it says otherwise. An
 * item is one row.
 *
 * mix_streams:   x = the mean of sigmoid(gates[s]) * streams[s]
 * inject:        streams[s] += 2 * sigmoid(gates[s] / count) * x, with one column for each gate
 * gate_by_match: streams[s] = sigmoid(signed root of (streams[s] . gates[s] / sqrt(width))) * x */
typedef struct {
    Rows streams, gates;
    Rows x; /* (rows, width) */
    int rows, count, width;
} StreamsJob;
