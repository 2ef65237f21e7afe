/* All the kernels, for the instruction set that the including file has chosen.
 *
 * That file defines `NAME`, the `LANES` of a vector, the `VECTORS` in a row of a product's tile, and
 * `PAIR`, which is 2 if products and attention are for bfloat16 and 1 if they are for float32.
 */

#include "vectors.h"

#include "panels.h"

#include "products.h"

#include "attention.h"

#include "attention_backward.h"
#include "cross_entropy.h"
#include "elementwise.h"

const Kernels NAME = {products, attention, attention_backward, elementwise, cross_entropy};
