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

static inline int centre_of(Form form) { return 1 << (form.bits - 1); }

/* Each type's name, and then its other fields in ENCODINGS. */
#define EACH_ENCODING(X)                                                                           \
    X(Q4_0, BLOCK, 18, {4, 1})                                                                     \
    X(Q4_1, BLOCK, 20, {4, 1, true})                                                               \
    X(Q5_0, BLOCK, 22, {5, 1})                                                                     \
    X(Q5_1, BLOCK, 24, {5, 1, true})                                                               \
    X(Q8_0, BLOCK, 34, {8, 1})                                                                     \
    X(MXFP4, BLOCK, 17, {5, 1})                                                                    \
    X(IQ4_NL, BLOCK, 18, {8, 1})                                                                   \
    X(Q2_K, SUPERBLOCK, 84, {2, 2, true})                                                          \
    X(Q3_K, SUPERBLOCK, 110, {3, 2})                                                               \
    X(Q4_K, SUPERBLOCK, 144, {4, 1, true})                                                         \
    X(Q5_K, SUPERBLOCK, 176, {5, 1, true})                                                         \
    X(Q6_K, SUPERBLOCK, 210, {6, 2})                                                               \
    X(IQ3_XXS, SUPERBLOCK, 98, {6, 1}, 256)                                                        \
    X(IQ3_S, SUPERBLOCK, 110, {5, 1}, 512)                                                         \
    X(IQ4_XS, SUPERBLOCK, 136, {8, 1})

#define AS_ENUMERATOR(name, ...) name,
typedef enum { EACH_ENCODING(AS_ENUMERATOR) } Encoding;

#define AS_ENTRY(name, ...) {#name, __VA_ARGS__},
static const struct {
    const char *name;
    int weights, bytes; /* of a stored block or super-block */
    Form form;
    int grid_size; /* the entries in the table that its indices point into, if it has one */
} ENCODINGS[] = {EACH_ENCODING(AS_ENTRY)};

enum { NUM_ENCODINGS = sizeof ENCODINGS / sizeof *ENCODINGS };
