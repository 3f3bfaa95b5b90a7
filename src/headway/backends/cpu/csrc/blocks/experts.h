/* The job that ends a mixture of experts. */
#pragma once

#include "../rows.h"

/* One of the experts that a row runs. */
typedef struct {
    int expert;
    float weight;
    const float *output; /* (width,) that expert's result for the row */
} Choice;

/* out = scale * the weighted sum of a row's outputs, or with `adds`, out += that. The sum runs in
 * the order of the row's choices. An item is one row. */
typedef struct {
    Rows out;
    bool adds;
    float scale;
    const Choice *choices; /* (rows, count) */
    int count, width;
} MixtureJob;
