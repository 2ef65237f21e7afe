/* All the kernels, for the instruction set that the including file has chosen.
 *
 * That file defines `NAME`, any `TARGET` for the compiler, the `LANES` of a vector, the `VECTORS`
 * in a row of a product's tile, and `PAIR`, which is 2 if products are in bfloat16 and 1 in
 * float32.
 */

#ifdef TARGET
#include <immintrin.h>
#define PRAGMA(words) _Pragma(#words)
#ifdef __clang__
#define USE(name) PRAGMA(clang attribute push(__attribute__((target(name))), apply_to = function))
#else
#define USE(name) PRAGMA(GCC target(name))
#endif
USE(TARGET)
#endif

// Each needs those before it.
#include "vectors.h"
#include "panels.h"
#include "products.h"
#include "attention_blocks.h"
#include "attention.h"
#include "attention_backward.h"
#include "cross_entropy.h"
#include "elementwise.h"
#include "adam.h"
#include "sums.h"
#include "unpacking.h"
#include "scan.h"

const Kernels NAME = {
    products, attention,  attention_backward, elementwise, cross_entropy,
    adam,     vector_sum, unpack_blocks,      look_up,     scan,
};

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif
