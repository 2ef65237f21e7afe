/* The calls that Python makes of the compiled kernels. Every field is eight bytes wide, so that
 * `native/__init__.py` can lay one out with no padding. Steps are in elements. */

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// GCC does not align its stack for AVX on Windows (its bug 54412).
#if defined(__MINGW32__) && !defined(__clang__) && !defined(UNALIGNED_MOVES)
#error Build with -DUNALIGNED_MOVES -Wa,-muse-unaligned-vector-move
#endif

typedef int64_t Int;

/* Only an element-wise program reads bytes. */
enum { FLOAT32, BFLOAT16, BYTE };
enum { MOST_TERMS = 8, MOST_OPERANDS = 16, RANK = 4 };

typedef struct {
    char *data;
    Int type, row_step, column_step;
} Matrix;

/* out = base + bias + the sum of each term's left @ right. A matrix that is absent has no data. */
typedef struct {
    Int rows, columns, count;
    Matrix out, base, bias;
    struct {
        Int depth;
        Matrix left, right;
    } terms[MOST_TERMS];
} Products;

/* By example, head and position. The last dimension is contiguous. */
typedef struct {
    char *data;
    Int steps[3];
} Heads;

/* Each query sees two runs of keys, whose bounds are four 32-bit numbers in `spans`. With no spans
 * it sees all the keys or, if `is_causal`, those up to its own. `sums` are the logs of the
 * softmax's divisors. In the forward pass, so many of the first keys may be `cached`, in tensors of
 * their own. `seen` and `kept` may have a bit for each score, the lowest first: a mask within the
 * spans, and dropout's, which keeps a weight with some `probability`. The gradients are for the
 * backward pass, which also fills `dots`. */
typedef struct {
    Int examples, heads, key_heads, queries, keys, width, value_width, is_causal, cached;
    double scale, probability;
    Heads query, key, value, out, sums, spans, seen, kept, cached_key, cached_value;
    Heads out_gradient, query_gradient, key_gradient, value_gradient, dots;
} Attention;

/* Linear attention in float32. `last` gets the last state's rows. With an `out_gradient`, it has
 * that state's gradient, and the call adds to the other gradients. */
typedef struct {
    Int examples, heads, length, width, value_width;
    Heads query, key, value, log_decay, rate, out, last;
    Heads out_gradient, query_gradient, key_gradient, value_gradient, decay_gradient, rate_gradient;
} Scan;

enum { LOAD, STORE, ROUND, ADD, MULTIPLY, DIVIDE, AFFINE, EXP, SIGMOID, NORMAL, RSQRT, SUM, SWAP };

/* A program of element-wise instructions, on operands whose last dimension is a row. */
typedef struct {
    Int registers, by_rows, length, shape[RANK];
    const struct Instruction {
        Int code, target, first, second;
        double factor, offset;
    } *program;
    struct {
        char *data;
        Int type, steps[RANK];
    } operands[MOST_OPERANDS];
} Elementwise;

/* For each row of logits: its loss, and its gradient if `gradient` has data. That is the softmax
 * minus the label's 1, times the row's factor. A row with the `ignored` label gets zeros. */
typedef struct {
    Int rows, columns, ignored;
    Matrix logits, labels, losses, gradient, factors;
} CrossEntropy;

/* AdamW's update of `count` floats, from their `gradient` times the `factor`. */
typedef struct {
    Int count;
    double factor, decay, beta1, beta2, rate, correction, epsilon;
    char *weight, *mean, *square, *gradient;
} Adam;

/* The `total` of the squares or the magnitudes of `count` floats, less any that are `subtracted`. */
typedef struct {
    Int count, of_squares;
    const char *numbers, *subtracted;
    double *total;
} Sum;

/* `count` numbers from GGUF's blocks of one `kind`. */
typedef struct {
    Int kind, block_size, block_bytes, count, type;
    const uint8_t *source;
    char *out;
} Blocks;

/* out = (table[code] - zero) * scale, for codes of 4 or 8 `bits`. Each row has `groups` scales and
 * any zeros: for `group_size` columns at a time, unless `group_of` says which each column takes. */
typedef struct {
    Int rows, columns, bits, is_high_first, group_size, groups, type;
    const uint8_t *codes;
    const float *table, *scales, *zeros;
    const int32_t *group_of;
    char *out;
} Lookup;

/* Calls `work(job, task, scratch)` for each task, on all the threads, each of which has so many
 * bytes of scratch. Returns false if there was no memory for that. */
bool in_parallel(void (*work)(const void *, Int, char *), const void *job, Int tasks, Int bytes);
Int thread_count(void);

typedef struct {
    bool (*products)(const void *);
    bool (*attention)(const void *);
    bool (*attention_backward)(const void *);
    bool (*elementwise)(const void *);
    bool (*cross_entropy)(const void *);
    bool (*adam)(const void *);
    bool (*sum)(const void *);
    bool (*unpack_blocks)(const void *);
    bool (*look_up)(const void *);
    bool (*scan)(const void *);
} Kernels;

extern const Kernels portable, avx2, avx512, avx512_bfloat16;
