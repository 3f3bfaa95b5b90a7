/* For Arm cores with the dot-product instructions: Cortex-A55 and A75, Neoverse N1, Apple's M1, and
 * all later ones. */
#if defined(__aarch64__)
#include "target.h"

#if defined(__APPLE__)
#include <sys/sysctl.h>

static bool supported(void) {
    int has = 0;
    sysctlbyname("hw.optional.arm.FEAT_DotProd", &has, &(size_t){sizeof has}, NULL, 0);
    return has;
}
#elif defined(__linux__)
#include <sys/auxv.h>

static bool supported(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#else
static bool supported(void) { return false; }
#endif

#if defined(__clang__)
BEGIN_TARGET("dotprod")
#elif defined(__ARM_FEATURE_DOTPROD) /* GCC cannot inline intrinsics into an older architecture */
BEGIN_TARGET("+dotprod")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
#define NARROWS 0
#define DOTS_I16 0
#define DOTS_QUADS 1
#define DOTS_LANES 1
#define ROWS_AT_ONCE 4
#include "neon.h"

/* In assembly, since Clang before 16 declares the intrinsic only under a compiler flag. */
#define SDOT(n)                                                                                    \
    if (lane == n)                                                                                 \
    __asm__("sdot %0.4s, %1.16b, %2.4b[" #n "]" : "+w"(sums) : "w"(weights), "w"(inputs))

INLINE ivec dot_lane(uvec weights, uvec inputs, int lane, ivec sums) {
    SDOT(0);
    SDOT(1);
    SDOT(2);
    SDOT(3);
    return sums;
}

#include "../body/body.h"
END_TARGET

const Kernels neon_dotprod_kernels = KERNELS("NEON DotProd", supported);
#endif
