/* GGUF's quantised types, and the integers that the kernels decode each into. */
#pragma once

#include "rows.h"

enum {
    BLOCK = 32,       /* inputs that are decoded and multiplied together */
    SUPERBLOCK = 256, /* inputs that the K types and most IQ types store together */
};

/* A decoded weight is scale * (value - 2^(bits - 1)), or with offsets, scale * value + offset. */
typedef struct {
    int bits;
    int parts; /* of a block, each with a scale and an offset of its own */
    bool has_offsets;
} Form;

/* clang-format off */
typedef enum {
    Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, MXFP4, IQ4_NL,
    Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ3_XXS, IQ3_S, IQ4_XS,
} Encoding;
/* clang-format on */

static const struct {
    const char *name;
    int weights, bytes; /* of a stored block or super-block */
    Form form;
    int grid_size; /* the entries in the table that its indices point into, if it has one */
} ENCODINGS[] = {
    [Q4_0] = {"Q4_0", BLOCK, 18, {4, 1}},
    [Q4_1] = {"Q4_1", BLOCK, 20, {4, 1, true}},
    [Q5_0] = {"Q5_0", BLOCK, 22, {5, 1}},
    [Q5_1] = {"Q5_1", BLOCK, 24, {5, 1, true}},
    [Q8_0] = {"Q8_0", BLOCK, 34, {8, 1}},
    [MXFP4] = {"MXFP4", BLOCK, 17, {5, 1}},
    [IQ4_NL] = {"IQ4_NL", BLOCK, 18, {8, 1}},
    [Q2_K] = {"Q2_K", SUPERBLOCK, 84, {2, 2, true}},
    [Q3_K] = {"Q3_K", SUPERBLOCK, 110, {3, 2}},
    [Q4_K] = {"Q4_K", SUPERBLOCK, 144, {4, 1, true}},
    [Q5_K] = {"Q5_K", SUPERBLOCK, 176, {5, 1, true}},
    [Q6_K] = {"Q6_K", SUPERBLOCK, 210, {6, 2}},
    [IQ3_XXS] = {"IQ3_XXS", SUPERBLOCK, 98, {8, 1}, 256},
    [IQ3_S] = {"IQ3_S", SUPERBLOCK, 110, {5, 1}, 512},
    [IQ4_XS] = {"IQ4_XS", SUPERBLOCK, 136, {8, 1}},
};

enum { NUM_ENCODINGS = sizeof ENCODINGS / sizeof *ENCODINGS };
