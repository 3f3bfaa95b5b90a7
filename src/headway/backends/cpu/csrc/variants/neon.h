/* The primitives that both Arm builds share. */
#pragma once

#include <arm_neon.h>

#define LANES 4
#define TILE_ROWS 5
#define TILE_STRIPS 1
#include "../body/vector.h"

INLINE vec multiply_add(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec larger(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE vec smaller(vec a, vec b) { return vminq_f32(a, b); }
INLINE vec load_f16(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
INLINE void store_f16(void *to, vec v) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(v))); }

INLINE uvec load_i8(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return (uvec)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(word))));
}

INLINE svec load_i8_pairs(const void *from) { return vmovl_s8(vld1_s8(from)); }

INLINE uvec look_up_bytes(const uint8_t *table, uvec indices) {
    return (uvec)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}

INLINE uvec look_up_quad(const uint32_t *grid, int size, uvec indices, bool high) {
    uvec i = half_of(indices, high);
    return (uvec){grid[i[0]], grid[i[1]], grid[i[2]], grid[i[3]]};
}
