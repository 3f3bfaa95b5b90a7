/* The weights of one feed-forward network: a dense block's, or an expert's. */
#pragma once

#include "../block.h"

typedef struct {
    int size; /* of the intermediate rows, padded to a multiple of STRIP */
    Activation activation;
    float alpha, limit; /* of CLAMPED_SWIGLU */
    enum {
        UNGATED,
        INTERLEAVED, /* each panel of `up` is a strip of the gate and a strip of the up matrix */
        SEPARATE,    /* the two differ in type, so the gate is a matrix of its own */
    } gating;
    Linear gate, up, down;
} Network;

Network read_network(Transformer *model, PyObject *fields);

/* A network's matmuls, in the order in which they run. Only a SEPARATE gate has the first. */
typedef enum { GATE_MATMUL, UP_MATMUL, DOWN_MATMUL } NetworkMatmul;

Matmul network_matmul(const Network *network, NetworkMatmul which, Rows out, Rows x, int rows);

/* Scratch for the rows that the down matrix takes. */
Rows take_activated(const Network *network, Arena *arena, int rows);
