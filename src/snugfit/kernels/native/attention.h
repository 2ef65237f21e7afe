/* Attention that never holds more than a block of scores, after FlashAttention (Dao, 2023).
 *
 * A task takes a panel's width of queries as the lanes of its vectors, and goes through the keys
 * that they see, a block at a time. So no sum crosses lanes or threads, and the results do not
 * depend on the number of threads.
 */

enum { BLOCK = 96 };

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

/* A task's scratch. Its `lanes` and `totals` have a row for each element of a head. */
typedef struct {
    float *scores, *slopes, *totals[2];
    Word *lanes[2], *rows;
} Workspace;

INLINE Int widest(const Attention *call) {
    return CEILING(MAX(call->width, call->value_width), LANES) * LANES;
}

INLINE Int workspace_bytes(const Attention *call) {
    return 4 * PANEL * (3 * BLOCK + 4 * widest(call));
}

static Workspace workspace_in(char *scratch, const Attention *call) {
    Int block = BLOCK * PANEL, size = widest(call) * PANEL;
    float *blocks = (float *)scratch, *wide = blocks + 3 * block;
    return (Workspace){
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

/* The dot products of some rows with the lanes' vectors. */
INLINE void dots(float *out, Rows rows, Int count, const Word *lanes) {
    Run run = {rows.data, rows.step * ITEM, 4, rows.width / PAIR, lanes};
    multiply(&run, 1, count, PANEL, out, false);
}

/* Adds the rows to each lane's total, by the `weights`, which it may change. */
static void add_rows(float *totals, Rows rows, Int count, float *weights, Word *packed) {
    if (PAIR == 1) {
        Run run = {rows.data, 4, 4 * rows.step, count, (const Word *)weights};
        return multiply(&run, 1, rows.width, PANEL, totals, true);
    }
    for (Int i = 0; i < count; i += 2) {
        const Floats *first = (const Floats *)(weights + i * PANEL), *second = first + VECTORS;
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            Floats next = i + 1 < count ? rounded(second[v]) : (Floats){0};
            ((Words *)(weights + i / 2 * PANEL))[v] = paired(rounded(first[v]), next);
        }
    }
    for (Int j = 0; j < rows.width; j += PANEL) {
        Int width = MIN(PANEL, rows.width - j);
        Block block = {rows.data + j * ITEM, OWN_TYPE, count, rows.step, width, 1};
        pack((Parts){packed, PANEL, PANEL}, block);
        Run run = from_packed(packed, PANEL, count, (const Word *)weights);
        multiply(&run, 1, width, PANEL, totals + j * PANEL, true);
    }
}

static void to_lanes(Word *lanes, Rows rows, Int count) {
    if (count < PANEL) memset(lanes, 0, 4 * PANEL * (rows.width / PAIR));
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
        for (int run = 0; run < 2 * VECTORS; run++) {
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

/* Turns scores into weights, and brings the earlier sums to the new highest scores. */
static void soften(const Attention *call, const Queries *queries, Int key, Int count,
                   const Workspace *space, Floats *highest, Floats *sums) {
    const float scale = call->scale;
    for (int v = 0; v < VECTORS; v++) {
        Floats *scores = (Floats *)space->scores + v, *end = scores + count * VECTORS;
        Floats *totals = (Floats *)space->totals[0] + v, top = highest[v], sum = {0};
        Ints position = (int32_t)key + (Ints){0};
        for (Floats *score = scores; score < end; score += VECTORS, position += 1) {
            *score = where(is_within(position, queries->bounds[v]), *score * scale, all(-INFINITY));
            top = larger(*score, top);
        }
        for (Floats *score = scores; score < end; score += VECTORS)
            sum += *score = exponential(*score - top);
        Floats fading = exponential(highest[v] - top);
        highest[v] = top, sums[v] = sums[v] * fading + sum;
        for (Int j = 0; j < call->value_width; j++) totals[j * VECTORS] *= fading;
    }
}

static void attention_task(const void *given, Int task, char *scratch) {
    const Attention *call = given;
    Workspace space = workspace_in(scratch, call);
    Queries q;
    find_queries(&q, call, task);
    Floats highest[VECTORS], sums[VECTORS], *totals = (Floats *)space.totals[0];
    for (int v = 0; v < VECTORS; v++) highest[v] = all(-3e38f), sums[v] = all(0);
    memset(totals, 0, 4 * PANEL * widest(call));
    to_lanes(space.lanes[0], rows_at(&call->query, q.own, call->width), q.count);
    FOR_EACH_BLOCK (q, key, count) {
        bool is_cached = key.position < call->cached;
        Place at = {key.example, key.head, key.position - (is_cached ? 0 : call->cached)};
        Rows keys = rows_at(is_cached ? &call->cached_key : &call->key, at, call->width);
        Rows values =
            rows_at(is_cached ? &call->cached_value : &call->value, at, call->value_width);
        dots(space.scores, keys, count, space.lanes[0]);
        soften(call, &q, key.position, count, &space, highest, sums);
        add_rows(space.totals[0], values, count, space.scores, space.rows);
    }
    for (int v = 0; v < VECTORS; v++) {
        Floats share = where(sums[v] == 0, all(0), 1 / sums[v]);
        for (Int j = 0; j < call->value_width; j++) totals[j * VECTORS + v] *= share;
    }
    for (Int lane = 0; lane < q.count; lane++) {
        float sum = ((float *)sums)[lane], top = ((float *)highest)[lane];
        *number_at(&call->sums, q.own, lane) = sum == 0 ? 0 : top + logf(sum);
    }
    write_lanes(rows_at(&call->out, q.own, call->value_width), q.count, space.totals[0]);
}

static bool attention(const void *given) {
    const Attention *call = given;
    Int tasks = call->examples * call->heads * CEILING(call->queries, PANEL);
    return in_parallel(attention_task, call, tasks, workspace_bytes(call));
}
