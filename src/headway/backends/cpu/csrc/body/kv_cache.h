/* Writes tokens to the KV cache, and copies them out. blocks/attention.h defines the layouts.
 *
 * A vector's stored bits depend on that vector alone. In int16 it is scaled to the Euclidean length
 * I16_LENGTH, as matrix.h explains. In int8 it is scaled by its largest value, after a Hadamard
 * transform has spread its outliers over all its columns. That transform keeps dot products and is
 * its own inverse, so queries take it too, and so do the sums of values. */
#pragma once

typedef int16_t narrow_svec __attribute__((vector_size(2 * LANES)));
typedef int8_t narrow_bvec __attribute__((vector_size(LANES)));

#if !defined(ATTENDS_IN_I16)
#define ATTENDS_IN_I16 0
#endif

/* Calls `function(type, ...)` with a constant type. */
#define WITH_INTEGER_TYPE(type, function, ...)                                                     \
    ((type) == KV_I16 ? function(KV_I16, __VA_ARGS__) : function(KV_I8, __VA_ARGS__))

/* Whether queries and weights are rounded to int16, for products that are sums of integers. */
INLINE bool multiplies_integers(KVType type) { return ATTENDS_IN_I16 && type != KV_F16; }

/* The transform that a cache in int8 has. It leaves `x` alone for any other. */
static void hadamard(float *x, int size, KVCache cache) {
    if (cache.type != KV_I8) return;
    int block = cache.hadamard_size;
    for (int d = 0; d < size; d += LANES) {
        vec v = load(x + d) * (1.0f / sqrtf((float)block));
        UNROLLED_FOR (int step = 1; step < LANES; step *= 2)
            v = swap_lanes(v, step) + choose((lane_indices() & step) != 0, -v, v);
        store(x + d, v);
    }
    for (int step = LANES; step < block; step *= 2)
        for (int d = 0; d < size; d += LANES) {
            if (d & step) continue;
            vec a = load(x + d), b = load(x + d + step);
            store(x + d, a + b);
            store(x + d + step, a - b);
        }
}

/* Stores the nearest integers to `v * factor`, which must fit the type. */
INLINE void store_integers(KVType type, void *to, vec v, float factor) {
    ivec rounded = (ivec)multiply_add(v, splat(factor), splat(0x1.8p23f)); /* in the low bits */
    narrow_svec words = __builtin_convertvector(rounded, narrow_svec);
    narrow_bvec bytes = __builtin_convertvector(words, narrow_bvec);
    memcpy(to, type == KV_I16 ? (void *)&words : &bytes, LANES * kv_type_size(type));
}

/* A scale is a bfloat16. */
INLINE float scale_from(half bits) { return ((vec)((uint32_t)bits << 16 | (uvec){0}))[0]; }

/* LANES tokens' scales, of their keys or of their values. */
INLINE vec load_scales(const KVScales *scales, bool of_values) {
    uvec words = (uvec)load(scales);
    return (vec)(words << (of_values ? 0 : 16) & 0xffff0000);
}

/* Writes `x` as integers, and returns their scale. `to` may be `x`. */
INLINE half quantise(KVType type, void *to, const float *x, int size) {
    vec squares = splat(1e-30f); /* so that zeros have a scale to divide by */
    for (int d = 0; d < size; d += LANES) {
        vec v = load(x + d);
        squares = type == KV_I16 ? multiply_add(v, v, squares) : larger(squares, v * v);
    }
    float least = type == KV_I16 ? sqrtf(tree_sum(squares)) / I16_LENGTH
                                 : sqrtf(tree_max(squares)) / INT8_MAX;
    half scale = (half)((((uvec)splat(least))[0] + 0xffff) >> 16); /* rounded up */
    float factor = 1.0f / scale_from(scale);
    for (int d = 0; d < size; d += LANES)
        store_integers(type, (char *)to + d * kv_type_size(type), load(x + d), factor);
    return scale;
}

static half quantise_for_cache(KVCache cache, void *to, const float *x, int size) {
    if (cache.type == KV_I16) return quantise(KV_I16, to, x, size);
    float copy[MAX_HEAD_DIM];
    hadamard(memcpy(copy, x, (size_t)size * sizeof *x), size, cache);
    return quantise(KV_I8, to, copy, size);
}

/* Puts a query in the form that its product with the cache's keys takes. As int16 it fills the
 * first half of its floats, and the last holds its scale. */
static void prepare_query(float *q, int head_dim, KVCache cache) {
    hadamard(q, head_dim, cache);
    if (multiplies_integers(cache.type))
        q[head_dim - 1] = scale_from(quantise(KV_I16, q, q, head_dim));
}

INLINE float query_scale(const float *q, int head_dim, KVType type) {
    return multiplies_integers(type) ? q[head_dim - 1] : 1;
}

/* ---- Strips of integers ---- */

/* Writes a token's key into a strip, as its column `slot`. */
INLINE void put_key(KVType type, char *restrict strip, int slot, const char *key, int size) {
    size_t pair = 2 * kv_type_size(type);
    for (size_t i = 0; i < (size_t)size / 2; i++)
        memcpy(strip + (i * STRIP + slot) * pair, key + i * pair, pair);
}

/* Writes a token's value into strips, as their row `slot`. It stores no other token's bytes, since
 * another thread may be writing the rest of the pair. */
INLINE void put_value(KVType type, char *restrict strips, int slot, const char *value, int size) {
    size_t bytes = kv_type_size(type);
    strips += (slot / 2 * 2 * STRIP + slot % 2) * bytes;
    for (int d = 0; d < size; d += STRIP)
        UNROLLED_FOR (int c = 0; c < STRIP; c++)
            memcpy(strips + (d * STRIP + 2 * c) * bytes, value + (d + c) * bytes, bytes);
}

/* As put_key for STRIP tokens, whose keys start at their column `first`. */
INLINE void put_keys(KVType type, char *restrict strip, const char *const tokens[STRIP], int first,
                     int size) {
    size_t pair = 2 * kv_type_size(type);
    const char *from[STRIP];
    UNROLLED_FOR (int t = 0; t < STRIP; t++) from[t] = tokens[t] + first * kv_type_size(type);
    for (size_t i = 0; i < (size_t)size / 2; i++)
        UNROLLED_FOR (int t = 0; t < STRIP; t++)
            memcpy(strip + (i * STRIP + t) * pair, from[t] + i * pair, pair);
}

/* As put_value for STRIP tokens. */
INLINE void put_values(KVType type, char *restrict strips, const char *const tokens[STRIP],
                       int size) {
    size_t bytes = kv_type_size(type);
    for (int t = 0; t < STRIP; t += 2)
        for (int d = 0; d < size; d += STRIP) {
            char *restrict to = strips + (d + t) * STRIP * bytes;
            const char *even = tokens[t] + d * bytes, *odd = tokens[t + 1] + d * bytes;
            ROLLED_FOR (size_t c = 0; c < STRIP; c++) {
                memcpy(to + 2 * c * bytes, even + c * bytes, bytes);
                memcpy(to + (2 * c + 1) * bytes, odd + c * bytes, bytes);
            }
        }
}

/* ---- One token ---- */

/* Clamps NaN too. Attention multiplies the values that a row may not see by zero, so NaN in a later
 * or a stale slot would otherwise reach that row. */
INLINE void store_clamped_f16(half *to, vec v) {
    const vec top = splat(65504.0f);
    store_f16(to, larger(choose(v < top, v, top), -top));
}

/* A token in strips has a few bytes in each of many lines, and a decode finds them all in memory.
 * Inline, or GCC takes the function for one without effects, and drops its calls. */
INLINE void prefetch_slot(const Attention *a, char *page, int slot) {
    if (a->cache.by_token) return;
    size_t row = STRIP * kv_type_size(a->cache.type), keys = a->head_dim * row;
    for (size_t line = 0; line < keys; line += 64) __builtin_prefetch(page + line, true);
    for (int d = 0; d < a->value_dim; d += STRIP)
        __builtin_prefetch(page + keys + (d + slot) * row, true);
    __builtin_prefetch(scales_of(a->cache, page) + slot, true);
}

/* Only the key's own columns are stored, without those that are the value. */
static void cache_key(const Attention *a, char *page, int slot, const float *key) {
    KVCache cache = a->cache;
    half rounded[MAX_HEAD_DIM];
    if (cache.type == KV_F16) {
        for (int d = 0; d < a->head_dim; d += LANES) store_clamped_f16(rounded + d, load(key + d));
        for (int d = 0; d < a->head_dim; d++) ((half *)page)[d * STRIP + slot] = rounded[d];
        return;
    }
    int size = cache.token_size - a->value_dim;
    char *to = (char *)rounded;
    if (cache.by_token) to = token_at(cache, page, slot) + a->value_dim * kv_type_size(cache.type);
    scales_of(cache, page)[slot].key =
        quantise_for_cache(cache, to, key + a->head_dim - size, size);
    if (!cache.by_token) WITH_INTEGER_TYPE(cache.type, put_key, page, slot, to, size);
}

static void cache_value(const Attention *a, char *page, int slot, const float *value) {
    KVCache cache = a->cache;
    char *strips = page + a->head_dim * STRIP * kv_type_size(cache.type);
    if (cache.type == KV_F16) {
        for (int d = 0; d < a->value_dim; d += LANES)
            store_clamped_f16((half *)strips + (d / STRIP * STRIP + slot) * STRIP + d % STRIP,
                              load(value + d));
        return;
    }
    half rounded[MAX_HEAD_DIM];
    char *to = cache.by_token ? token_at(cache, page, slot) : (char *)rounded;
    scales_of(cache, page)[slot].value = quantise_for_cache(cache, to, value, a->value_dim);
    if (!cache.by_token) WITH_INTEGER_TYPE(cache.type, put_value, strips, slot, to, a->value_dim);
}
