/* The core of a matrix product, after Goto and van de Geijn (2008).
 *
 * A word is one float or, where `PAIR` is 2, two bfloat16 numbers that are neighbours along the
 * sum. The right factor is copied to a panel, which has `PANEL` words for each word of depth. The
 * left is read where it is, a word at a time. Sums are in float32, and their order depends only on
 * the depth.
 */

enum { PANEL = VECTORS * LANES, HEIGHT = 6, TALL = 8, LINE = 64, ROWS_AHEAD = 16 };
enum { ITEM = 4 / PAIR, OWN_TYPE = PAIR == 2 ? BFLOAT16 : FLOAT32 };

typedef uint32_t Word __attribute__((aligned(2), may_alias));

/* The numbers of the rows or depths that count, in order. NULL stands for all of them. */
typedef const int32_t *Chosen;

INLINE Int chosen(Chosen numbers, Int index) { return numbers ? numbers[index] : index; }

/* A stretch of the sum. The steps of `left` are in bytes, and `depth` is in words. */
typedef struct {
    const char *left;
    Int row_step, depth_step, depth;
    const Word *panel;
    Chosen rows;
} Run;

/* What is to be packed, as a right factor. The steps are in elements, and one of them is 1. It must
 * be `step` if only some `depths` are chosen. */
typedef struct {
    const char *data;
    Int type, depth, depth_step, columns, step;
    Chosen depths;
} Block;

/* Each `width` of a block's columns becomes a part, with `pitch` words for each word of depth. */
typedef struct {
    Word *start;
    Int width, pitch, part_words;
} Parts;

INLINE Floats multiply_add(Floats total, Words left, Words right) {
#if PAIR == 2
    return (Floats)_mm512_dpbf16_ps((__m512)total, (__m512bh)left, (__m512bh)right);
#else
    return total + (Floats)left * (Floats)right;
#endif
}

/* The words for a depth of `PAIR`, from floats that have been rounded to the panel's type. */
INLINE Words paired(Floats first, Floats second) {
    if (PAIR == 1) return (Words)first;
    return ((Words)first >> 16) | (Words)second;
}

INLINE void pack_rows(Parts parts, Block block, const Int type) {
    const Int step = block.depth_step * size_of(type);
    for (Int k = 0; k < block.depth; k += PAIR) {
        const char *row = block.data + chosen(block.depths, k) * step;
        const char *next = block.data + chosen(block.depths, MIN(k + 1, block.depth - 1)) * step;
        Word *part = parts.start + k / PAIR * parts.pitch;
        // Each row is in a page of its own, so the processor cannot foresee these reads.
        for (Int j = 0; j < block.columns * size_of(type) + LINE - 1; j += LINE) {
            UNROLLED for (int i = 0; i < PAIR; i++) __builtin_prefetch(row + (ROWS_AHEAD + i) * step + j, 0, 2);
        }
        for (Int j = 0; j < block.columns; j += parts.width, part += parts.part_words) {
            for (Int i = j; i < MIN(j + parts.width, block.columns); i += LANES) {
                Floats first = load(row + i * size_of(type), type, block.columns - i), second = {0};
                if (PAIR == 2 && k + 1 < block.depth)
                    second = load(next + i * size_of(type), type, block.columns - i);
                *(Words *)(part + i - j) = paired(first, second);
            }
        }
    }
}

/* Words are transposed whole, so bfloat16 for a float32 panel is split only afterwards. */
INLINE void pack_columns(Word *part, Int pitch, Block block, const Int type) {
    const Int bytes = block.depth * size_of(type), words = CEILING(bytes, 4);
    for (Int j = 0; j < block.columns; j += LANES) {
        for (Int k = 0; k < words; k += LANES) {
            Words square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) {
                const char *row = block.data + (j + i) * block.step * size_of(type) + 4 * k;
                __builtin_prefetch(row + 256);
                square[i] = load_bytes(row, j + i < block.columns ? bytes - 4 * k : 0);
            }
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++) {
                if (k + i >= words) break;
                if (type == OWN_TYPE) {
                    *(Words *)(part + (k + i) * pitch + j) = square[i];
                    continue;
                }
                *(Words *)(part + 2 * (k + i) * pitch + j) = square[i] << 16;
                if (2 * (k + i) + 1 < block.depth)
                    *(Words *)(part + (2 * (k + i) + 1) * pitch + j) = square[i] & 0xffff0000;
            }
        }
    }
}

/* It writes whole vectors, so a part needs a vector's room after its end. */
static void pack(Parts parts, Block block) {
    bool is_wide = PAIR == 1 && block.type == FLOAT32;
    if (block.step == 1 || block.columns == 1)
        return is_wide ? pack_rows(parts, block, FLOAT32) : pack_rows(parts, block, BFLOAT16);
    for (Int left = block.columns; left > 0; left -= parts.width) {
        block.columns = MIN(parts.width, left);
        if (is_wide) pack_columns(parts.start, parts.pitch, block, FLOAT32);
        else pack_columns(parts.start, parts.pitch, block, BFLOAT16);
        parts.start += parts.part_words,
            block.data += parts.width * block.step * size_of(block.type);
    }
}

/* The left factor of a run, when it has been packed as its transpose. */
INLINE Run from_packed(const Word *left, Int pitch, Int depth, const Word *panel) {
    return (Run){(const char *)left, 4, 4 * pitch, CEILING(depth, PAIR), panel};
}

INLINE void tile(const int height, const int vectors, const Run *runs, int count, Int row, Int rows,
                 float *sums, bool adds) {
    Floats totals[TALL][VECTORS];
    UNROLLED for (int i = 0; i < height; i++) {
        UNROLLED for (int j = 0; j < vectors; j++) totals[i][j] = (Floats){0};
    }
    for (const Run *run = runs; run < runs + count; run++) {
        // Rows beyond the last repeat it, and are not stored.
        Int offsets[TALL];
        UNROLLED for (int i = 0; i < height; i++) {
            offsets[i] = chosen(run->rows, row + MIN(i, rows - 1)) * run->row_step;
        }
        const char *left = run->left;
        const Word *panel = run->panel;
        for (Int k = run->depth; k; k--, left += run->depth_step, panel += PANEL) {
            Words right[VECTORS];
            UNROLLED for (int j = 0; j < vectors; j++) right[j] = ((const Words *)panel)[j];
            UNROLLED for (int i = 0; i < height; i++) {
                Words word = *(const Word *)(left + offsets[i]) + (Words){0};
                UNROLLED for (int j = 0; j < vectors; j++) {
                    totals[i][j] = multiply_add(totals[i][j], word, right[j]);
                }
            }
        }
    }
    // The earlier sums are added last, so that a long sum loses less to rounding.
    UNROLLED for (int i = 0; i < height; i++) {
        Floats *row_sums = (Floats *)(sums + i * PANEL);
        UNROLLED for (int j = 0; j < vectors; j++) {
            if (i < rows && adds) row_sums[j] += totals[i][j];
            else if (i < rows) row_sums[j] = totals[i][j];
        }
    }
}

/* Sets or `adds` to `sums`, which has a panel's width, the product of the runs. */
static __attribute__((noinline)) void multiply(const Run *runs, int count, Int rows, Int columns,
                                               float *sums, bool adds) {
    Int vectors = CEILING(columns, LANES), height = vectors == 1 ? TALL : HEIGHT;
    for (Int row = 0; rows > 0; row += height, rows -= height, sums += height * PANEL) {
        if (vectors == 1) tile(TALL, 1, runs, count, row, rows, sums, adds);
        else if (vectors == 2 && VECTORS > 2) tile(HEIGHT, 2, runs, count, row, rows, sums, adds);
        else if (vectors == 3 && VECTORS > 3) tile(HEIGHT, 3, runs, count, row, rows, sums, adds);
        else if (rows <= 4) tile(4, VECTORS, runs, count, row, rows, sums, adds);
        else tile(HEIGHT, VECTORS, runs, count, row, rows, sums, adds);
    }
}
