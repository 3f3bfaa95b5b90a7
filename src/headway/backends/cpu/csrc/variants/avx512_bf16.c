#if defined(__x86_64__)
#include "target.h"

static bool supported(void) {
    return avx512_vnni_kernels.supported() && __builtin_cpu_supports("avx512bf16");
}

BEGIN_TARGET("avx512f,avx512dq,avx512bw,avx512vnni,avx512bf16,fma,prfchw")
#define NARROWS 1
#define DOTS_I16 1
#define DOTS_QUADS 1
#define USES_WINOGRAD __builtin_cpu_is("amd") /* Intel adds on the ports that multiply */
#include "avx512.h"

INLINE void store_bf16(void *to, vec v) { _mm256_storeu_si256(to, (__m256i)_mm512_cvtneps_pbh(v)); }

/* Adds, in each lane, the product of one pair of inputs with that lane's pair of weights. */
INLINE vec dot_bf16(const void *pair, const void *weights, vec sums) {
    int32_t bits;
    memcpy(&bits, pair, sizeof bits);
    return _mm512_dpbf16_ps(sums, (__m512bh)_mm512_set1_epi32(bits), (__m512bh)load(weights));
}

#include "../body/body.h"
END_TARGET

const Kernels avx512_bf16_kernels = KERNELS("AVX-512 BF16", supported);
#endif
