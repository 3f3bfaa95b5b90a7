/* For CPUs that have VNNI without AVX-512, such as Intel's Core from Alder Lake on. */
#include "../kernels.h"

#if HAS_AVX2_VNNI
#include <cpuid.h>

#include "target.h"

/* Bit 4 of this leaf is AVX-VNNI, which not every compiler can ask about by name. */
static bool supported(void) {
    unsigned a, b, c, d;
    return avx2_kernels.supported() && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}

BEGIN_TARGET("avx2,avxvnni,fma,prfchw,f16c")
#define DOTS_QUADS 1
#include "avx2.h"

INLINE ivec dot_quad(uvec weights, uvec inputs, ivec sums) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
    return sums;
}

#include "../body/body.h"
END_TARGET

const Kernels avx2_vnni_kernels = KERNELS("AVX2 VNNI", supported);
#endif
