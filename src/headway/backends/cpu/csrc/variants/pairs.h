/* Products of bytes on x86 without VNNI, at any width.
 *
 * They are in assembly because the compiler would regroup the sums, and run out of registers. */
#pragma once

INLINE svec multiply_pair(uvec weights, uvec inputs) {
    svec products;
    __asm__("vpmaddubsw %2, %1, %0" : "=v"(products) : "v"(weights), "v"(inputs));
    return products;
}

INLINE svec dot_pair(uvec weights, uvec inputs, svec sums) {
    svec products;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
            : "+v"(sums), "=&v"(products)
            : "v"(weights), "v"(inputs));
    return sums;
}

INLINE ivec widen_pairs(svec sums, short factor) {
    ivec wide;
    __asm__("vpmaddwd %2, %1, %0" : "=v"(wide) : "v"(sums), "v"(factor + (svec){0}));
    return wide;
}
