#if defined(__x86_64__)
#include "target.h"

static bool supported(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512bw");
}

BEGIN_TARGET("avx512f,avx512dq,avx512bw,fma,prfchw")
#define NARROWS 0
#define DOTS_I16 0
#define DOTS_QUADS 0
#include "avx512.h"

#include "../body/body.h"
END_TARGET

const Kernels avx512_kernels = KERNELS("AVX-512", supported);
#endif
