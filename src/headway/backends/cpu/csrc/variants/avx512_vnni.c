#if defined(__x86_64__)
#include "target.h"

static bool supported(void) {
    return avx512_kernels.supported() && __builtin_cpu_supports("avx512vnni");
}

BEGIN_TARGET("avx512f,avx512dq,avx512bw,avx512vnni,fma,prfchw")
#define NARROWS 0
#define DOTS_I16 1
#define DOTS_QUADS 1
#include "avx512.h"

#include "../body/body.h"
END_TARGET

const Kernels avx512_vnni_kernels = KERNELS("AVX-512 VNNI", supported);
#endif
