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

enum { CENTRED_4, CENTRED_5, CENTRED_8, OFFSET_4, OFFSET_5, HALVES_3, HALVES_6, OFFSET_HALVES_2 };

static const Form FORMS[] = {
    [CENTRED_4] = {4, 1, false}, [CENTRED_5] = {5, 1, false},      [CENTRED_8] = {8, 1, false},
    [OFFSET_4] = {4, 1, true},   [OFFSET_5] = {5, 1, true},        [HALVES_3] = {3, 2, false},
    [HALVES_6] = {6, 2, false},  [OFFSET_HALVES_2] = {2, 2, true},
};

/* clang-format off */
typedef enum {
    Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, MXFP4, IQ4_NL,
    Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ3_XXS, IQ3_S, IQ4_XS,
} Encoding;
/* clang-format on */

static const struct {
    const char *name;
    int weights, bytes; /* of a stored block or super-block */
    int form;
    int grid_size; /* the entries in the table that its indices point into, if it has one */
} ENCODINGS[] = {
    [Q4_0] = {"Q4_0", BLOCK, 18, CENTRED_4},
    [Q4_1] = {"Q4_1", BLOCK, 20, OFFSET_4},
    [Q5_0] = {"Q5_0", BLOCK, 22, CENTRED_5},
    [Q5_1] = {"Q5_1", BLOCK, 24, OFFSET_5},
    [Q8_0] = {"Q8_0", BLOCK, 34, CENTRED_8},
    [MXFP4] = {"MXFP4", BLOCK, 17, CENTRED_5},
    [IQ4_NL] = {"IQ4_NL", BLOCK, 18, CENTRED_8},
    [Q2_K] = {"Q2_K", SUPERBLOCK, 84, OFFSET_HALVES_2},
    [Q3_K] = {"Q3_K", SUPERBLOCK, 110, HALVES_3},
    [Q4_K] = {"Q4_K", SUPERBLOCK, 144, OFFSET_4},
    [Q5_K] = {"Q5_K", SUPERBLOCK, 176, OFFSET_5},
    [Q6_K] = {"Q6_K", SUPERBLOCK, 210, HALVES_6},
    [IQ3_XXS] = {"IQ3_XXS", SUPERBLOCK, 98, CENTRED_8, 256},
    [IQ3_S] = {"IQ3_S", SUPERBLOCK, 110, CENTRED_5, 512},
    [IQ4_XS] = {"IQ4_XS", SUPERBLOCK, 136, CENTRED_8},
};

enum {
    NUM_FORMS = sizeof FORMS / sizeof *FORMS,
    NUM_ENCODINGS = sizeof ENCODINGS / sizeof *ENCODINGS,
};
