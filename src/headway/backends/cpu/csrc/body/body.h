/* The kernel body. Each file in variants/ includes it once, after defining:
 *
 *   LANES                     floats in a vector, before including vector.h
 *   TILE_ROWS, TILE_STRIPS    the tile whose sums fill the registers
 *   ROWS_AT_ONCE              the rows of such a tile with quantised weights, a whole panel wide
 *   NARROWS                   whether store_bf16 and dot_bf16 exist
 *   DOTS_I16                  whether store_i16 and dot_i16 exist
 *   DOTS_QUADS                whether dot_quad exists, or multiply_pair, dot_pair and widen_pairs
 *   DOTS_LANES                if defined, dot_lane replaces dot_quad, and lanes.h has the tile
 *   multiply_add, larger, smaller, load_i8, load_i8_pairs, load_f16, store_f16, look_up_bytes,
 *   look_up_quad
 *   USES_WINOGRAD             if defined, whether this CPU gains from winograd.h; needs 16 lanes
 *   ATTENDS_IN_I16            only if dot_i16 exists for attention
 *
 * dot_quad adds, in each 32-bit lane, the products of four unsigned weights with four signed
 * inputs. multiply_pair sums two such products in each 16-bit lane, dot_pair adds that, and
 * widen_pairs gives `factor` times the sum of each two such lanes.
 *
 * dot_i16 adds, in each lane, the product of its pair of inputs with its pair of weights, to sums
 * that hold the bits of integers.
 *
 * dot_lane is dot_quad with signed weights, and with the inputs in one lane of a vector.
 *
 * look_up_bytes replaces each byte, which is below 16, with that entry of a table. look_up_quad
 * replaces each lane with the entry of a Matrix's grid that its low or its high half points to.
 *
 * `larger` and `smaller` may return either argument when one is NaN.
 */
#pragma once

#include "maths.h"
#include "norm.h"
#include "quantised.h"
#include "tile.h"
#include "winograd_q4_k.h"
#include "x86.h"

#if DOTS_I16
#include "int16.h"
#define ROUND_WEIGHTS round_weights
#else
#define ROUND_WEIGHTS NULL
#endif

#include "attention.h"
#include "convolution.h"
#include "delta_rule.h"
#include "elementwise.h"
#include "experts.h"
#include "indexer.h"
#include "matmul.h"
#include "rope.h"
#include "sample.h"
#include "streams.h"

_Static_assert(TILE_ROWS <= MAX_TILE_ROWS, "attention's scratch holds MAX_TILE_ROWS rows");

/* Users store an encoder's vectors, so a build's choice must never change. */
#define ENCODER_DTYPE (NARROWS ? "bfloat16" : DOTS_I16 && LANES == 8 ? "int16" : "float16")

#define KERNELS(title, test)                                                                       \
    {                                                                                              \
        .name = title,                                                                             \
        .supported = test,                                                                         \
        .tile_rows = TILE_ROWS,                                                                    \
        .converted_bytes = converted_bytes,                                                        \
        .converts_for = converts_for,                                                              \
        .narrows = NARROWS,                                                                        \
        .encoder_dtype = ENCODER_DTYPE,                                                            \
        .round_weights = ROUND_WEIGHTS,                                                            \
        .convert = convert,                                                                        \
        .matmul = matmul,                                                                          \
        .norm = norm,                                                                              \
        .elementwise = elementwise,                                                                \
        .rope_and_cache = rope_and_cache,                                                          \
        .cache_index_keys = cache_index_keys,                                                      \
        .choose_blocks = choose_blocks,                                                            \
        .attend = attend,                                                                          \
        .merge_spans = merge_spans,                                                                \
        .sum_mixture = sum_mixture,                                                                \
        .convolve = convolve,                                                                      \
        .delta_rule = delta_rule,                                                                  \
        .gated_norm = gated_norm,                                                                  \
        .mix_streams = mix_streams,                                                                \
        .inject = inject,                                                                          \
        .gate_by_match = gate_by_match,                                                            \
        .sample = sample,                                                                          \
    }
