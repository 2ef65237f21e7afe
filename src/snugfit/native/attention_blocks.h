/* What both passes of attention do with a block of scores, whose columns are a panel's lanes. */

enum { BLOCK = 96, BITS_READ = 24 };

typedef struct {
    int32_t bounds[4];
} Span;

typedef struct {
    Int example, head, position;
} Place;

/* One head's vectors, from some position on. */
typedef struct {
    char *data;
    Int step, width;
} Rows;

/* A task's scratch. Its `lanes` and `totals` have a row for each element of a head. Only the first
 * `vectors` of each row are in use. */
typedef struct {
    Int vectors;
    float *scores, *slopes, *totals[2];
    Word *lanes[2], *rows;
} Workspace;

INLINE Int widest(const Attention *call) {
    return CEILING(MAX(call->width, call->value_width), LANES) * LANES;
}

INLINE Int workspace_bytes(const Attention *call) {
    return 4 * PANEL * (3 * BLOCK + 4 * widest(call));
}

static Workspace workspace_in(char *scratch, const Attention *call, Int lanes) {
    Int block = BLOCK * PANEL, size = widest(call) * PANEL;
    float *blocks = (float *)scratch, *wide = blocks + 3 * block;
    return (Workspace){
        CEILING(lanes, LANES),
        blocks,
        blocks + block,
        {wide, wide + size},
        {(Word *)(wide + 2 * size), (Word *)(wide + 3 * size)},
        (Word *)(blocks + 2 * block),
    };
}

INLINE Int offset_of(const Heads *tensor, Place at) {
    return at.example * tensor->steps[0] + at.head * tensor->steps[1]
           + at.position * tensor->steps[2];
}

INLINE Rows rows_at(const Heads *tensor, Place at, Int width) {
    return (Rows){tensor->data + offset_of(tensor, at) * ITEM, tensor->steps[2], width};
}

INLINE float *number_at(const Heads *tensor, Place at, Int further) {
    return (float *)tensor->data + offset_of(tensor, at) + further * tensor->steps[2];
}

INLINE Span span_of(const Attention *call, Int example, Int query) {
    if (!call->spans.data)
        return (Span){{0, 0, 0, call->is_causal ? MIN(query + 1, call->keys) : call->keys}};
    Span span = *(const Span *)number_at(&call->spans, (Place){example, 0, query}, 0);
    for (int i = 0; i < 4; i++) span.bounds[i] = MIN(MAX(span.bounds[i], 0), call->keys);
    return span;
}

INLINE Ints is_within(Ints key, const Ints bounds[4]) {
    return ((key >= bounds[0]) & (key < bounds[1])) | ((key >= bounds[2]) & (key < bounds[3]));
}

/* The dot products of some rows with one side's lanes: the scores for 0, and the slopes for 1. */
INLINE void dots(const Workspace *space, int side, Rows rows, Int count) {
    Run run = {rows.data, rows.step * ITEM, 4, rows.width / PAIR, space->lanes[side]};
    multiply(&run, 1, count, space->vectors * LANES, side ? space->slopes : space->scores, false);
}

/* Adds the rows to each lane's total on one side, by the `weights`, which it may change. */
static void add_rows(const Workspace *space, int side, Rows rows, Int count, float *weights) {
    const Int lanes = space->vectors * LANES;
    if (PAIR == 1) {
        Run run = {rows.data, 4, 4 * rows.step, count, (const Word *)weights};
        return multiply(&run, 1, rows.width, lanes, space->totals[side], true);
    }
    for (Int i = 0; i < count; i += 2) {
        const Floats *first = (const Floats *)(weights + i * PANEL), *second = first + VECTORS;
        for (int v = 0; v < space->vectors; v++) {
            Floats next = i + 1 < count ? rounded(second[v]) : (Floats){0};
            ((Words *)(weights + i / 2 * PANEL))[v] = paired(rounded(first[v]), next);
        }
    }
    for (Int j = 0; j < rows.width; j += PANEL) {
        Int width = MIN(PANEL, rows.width - j);
        Block block = {rows.data + j * ITEM, OWN_TYPE, count, rows.step, width, 1};
        pack((Parts){space->rows, PANEL, PANEL}, block);
        Run run = from_packed(space->rows, PANEL, count, (const Word *)weights);
        multiply(&run, 1, width, lanes, space->totals[side] + j * PANEL, true);
    }
}

static void clear_totals(const Workspace *space, int side, Int width) {
    Floats *row = (Floats *)space->totals[side];
    for (Int j = 0; j < width; j++, row += VECTORS) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            if (v < space->vectors) row[v] = all(0);
        }
    }
}

static void to_lanes(Word *lanes, Rows rows, Int count) {
    pack_columns(lanes, PANEL, (Block){rows.data, OWN_TYPE, rows.width, 1, count, rows.step},
                 OWN_TYPE);
}

/* Writes each lane's total as a row. */
static void write_lanes(Rows rows, Int count, const float *totals) {
    for (Int lane = 0; lane < count; lane += LANES) {
        for (Int j = 0; j < rows.width; j += LANES) {
            Words square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) {
                square[i] = *(const Words *)(totals + (j + i) * PANEL + lane);
            }
            transpose(square);
            for (int i = 0; i < MIN(LANES, count - lane); i++) {
                char *target = rows.data + ((lane + i) * rows.step + j) * ITEM;
                store(target, OWN_TYPE, rows.width - j, (Floats)square[i]);
            }
        }
    }
}

/* A block of queries, with each one's span. */
typedef struct {
    Place own;
    Int key_head, count;
    Ints bounds[VECTORS][4];
} Queries;

static void find_queries(Queries *found, const Attention *call, Int task) {
    // The last blocks usually see the most keys, so they are begun first.
    Int blocks = CEILING(call->queries, PANEL), head = task % call->heads,
        rest = task / call->heads;
    Place own = {rest / blocks, head, (blocks - 1 - rest % blocks) * PANEL};
    Int key_head = head / (call->heads / call->key_heads);
    *found = (Queries){own, key_head, MIN(PANEL, call->queries - own.position)};
    for (Int lane = 0; lane < found->count; lane++) {
        Span span = span_of(call, own.example, own.position + lane);
        for (int i = 0; i < 4; i++) found->bounds[lane / LANES][i][lane % LANES] = span.bounds[i];
    }
}

/* Moves `position` on to the next key that some query sees, and counts the block that it begins. */
static Int next_keys(const Attention *call, const Queries *queries, Int *position) {
    int32_t start = call->keys, stop = 0;
    for (int pass = 0; pass < 2; pass++) {
        for (int run = 0; run < 2 * CEILING(queries->count, LANES); run++) {
            const Ints *bounds = queries->bounds[run / 2] + run % 2 * 2;
            for (int lane = 0; lane < LANES; lane++) {
                int32_t low = MAX(bounds[0][lane], *position), high = bounds[1][lane];
                if (low < high && !pass) start = MIN(start, low);
                if (low < high && pass && low <= start + LANES) stop = MAX(stop, high);
            }
        }
    }
    *position = start;
    return MIN(BLOCK, (start < call->cached ? MIN(stop, call->cached) : stop) - start);
}

/* For each block of `count` keys that the queries see, from the one at `key`. */
#define FOR_EACH_BLOCK(q, key, count) \
    Place key = {q.own.example, q.key_head, 0}; \
    for (Int count; (count = next_keys(call, &q, &key.position)) > 0; key.position += count)

/* A bit for each score. A score is multiplied by `factor` if its bit is set, or else is `fill`. */
typedef struct {
    const Heads *bits;
    Int row_bytes;
    float factor, fill;
} Mask;

INLINE Mask seen_mask(const Attention *call) {
    return (Mask){&call->seen, CEILING(call->keys, 8), 1, -INFINITY};
}

INLINE Mask kept_mask(const Attention *call) {
    return (Mask){&call->kept, CEILING(call->keys, 8), 1 / call->probability, 0};
}

/* At least `BITS_READ` of a query's bits, from that of one key. */
INLINE uint32_t bits_at(Mask mask, Place query, Int key) {
    const char *start = mask.bits->data + offset_of(mask.bits, query) + key / 8;
    uint32_t word = 0;
    if (key / 8 + 4 <= mask.row_bytes) word = *(const Word *)start;
    else
        for (Int i = 0; key / 8 + i < mask.row_bytes; i++) word |= (uint8_t)start[i] << 8 * i;
    return word >> key % 8;
}

INLINE void apply_bits(Mask mask, Words bits, Floats *score) {
    *score = where((bits & 1) != 0, *score * mask.factor, all(mask.fill));
}

/* Masks a block whose lanes are queries, and whose rows are `count` keys from `key`. */
static void mask_queries(Mask mask, const Queries *queries, Int key, Int count, float *block) {
    for (Int first = 0; mask.bits->data && first < count; first += BITS_READ) {
        Words bits[VECTORS] = {0};
        Place query = queries->own;
        for (Int lane = 0; lane < queries->count; lane++, query.position++)
            ((Word *)bits)[lane] = bits_at(mask, query, key + first);
        for (Int i = first; i < MIN(first + BITS_READ, count); i++)
            for (int v = 0; v * LANES < queries->count; v++)
                apply_bits(mask, bits[v] >> (uint32_t)(i - first),
                           (Floats *)block + i * VECTORS + v);
    }
}

/* Masks a block whose lanes are keys from `key`, and whose rows are `count` queries. */
static void mask_keys(Mask mask, Place query, Int count, Int key, float *block) {
    for (Int i = 0; mask.bits->data && i < count; i++, query.position++) {
        for (int v = 0; v < VECTORS && key + v * LANES < 8 * mask.row_bytes; v++) {
            Words bits =
                (bits_at(mask, query, key + v * LANES) + (Words){0}) >> (Words)lane_numbers();
            apply_bits(mask, bits, (Floats *)block + i * VECTORS + v);
        }
    }
}
