#if defined(__x86_64__)
#include "target.h"

/* Every CPU with AVX2 and FMA also has F16C, which not every compiler can ask about. */
static bool supported(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

BEGIN_TARGET("avx2,fma,prfchw,f16c")
#define DOTS_QUADS 0
#include "avx2.h"
#include "pairs.h"

#include "../body/body.h"
END_TARGET

const Kernels avx2_kernels = KERNELS("AVX2", supported);
#endif
