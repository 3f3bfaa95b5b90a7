/* The kernel body. Each file in variants/ includes it once, after defining:
 *
 *   LANES                     floats in a vector, before including vector.h
 *   TILE_ROWS, TILE_STRIPS    the tile whose sums fill the registers
 *   NARROWS                   whether store_bf16 and dot_bf16 exist
 *   QUANTISES                 whether store_i16 and dot_i16 exist
 *   multiply_add, larger, smaller, load_f16, store_f16
 *
 * `larger` and `smaller` may return either argument when one is NaN.
 */
#pragma once

#include "maths.h"
#include "tile.h"

#include "attention.h"
#include "product.h"
#include "rowwise.h"
#include "sample.h"

_Static_assert(TILE_ROWS <= MAX_TILE_ROWS, "attention's scratch holds MAX_TILE_ROWS rows");

#if QUANTISES
#define QUANTISE quantise
#else
#define QUANTISE NULL
#endif

#define KERNELS(name, supported)                                                                   \
    {name,       supported, TILE_ROWS, NARROWS, product, norm,                                     \
     layer_norm, rotate,    attend,    sample,  QUANTISE}
