/* A sum of matrix products, each element of which is rounded and written once.
 *
 * A task packs some panels, which stay in the second cache, and passes a few rows at a time by all
 * of them. Where panels are in float32, a factor in bfloat16 is widened as it is packed.
 */

enum { DEEPEST = 832, STRIP = 48, TALLEST = 24 * STRIP, TASK_WORDS = 80 * 1024, WIDEST = 256 };

/* A task has `height` rows and `width` columns, and packs a `depth` of words at a time. */
typedef struct {
    const Products *call;
    Int height, width, column_tasks, depth;
    bool is_deep;
} ProductsJob;

typedef struct {
    Int term, start, depth;
} Stretch;

INLINE char *element(const Matrix *matrix, Int row, Int column) {
    Int offset = row * matrix->row_step + column * matrix->column_step;
    return matrix->data + offset * size_of(matrix->type);
}

INLINE void prefetch(const Matrix *matrix, Int row, Int rows, Int column) {
    for (Int i = 0; matrix->data && i < rows; i++)
        for (Int j = 0; j < PANEL; j += 16) __builtin_prefetch(element(matrix, row + i, column + j));
}

INLINE void write_sums(const Products *call, const float *sums, Int row, Int rows, Int column,
                       const Int columns, const Int type) {
    const Matrix base = call->base, bias = call->bias;
    for (Int i = 0; i < rows; i++) {
        char *out = element(&call->out, row + i, column);
        UNROLLED for (Int j = 0; j < MIN(columns, PANEL); j += LANES) {
            Floats x = *(const Floats *)(sums + i * PANEL + j);
            if (bias.data) x += load(element(&bias, 0, column + j), bias.type, columns - j);
            if (base.data) x += load(element(&base, row + i, column + j), base.type, columns - j);
            store(out + j * size_of(type), type, columns - j, x);
        }
    }
}

static void write_panel(const Products *call, const float *sums, Int row, Int rows, Int column,
                        Int columns) {
    if (columns < PANEL) write_sums(call, sums, row, rows, column, columns, call->out.type);
    else if (call->out.type == FLOAT32) write_sums(call, sums, row, rows, column, PANEL, FLOAT32);
    else write_sums(call, sums, row, rows, column, PANEL, BFLOAT16);
}

/* The stretches of the terms that come next, as many as there is `room` for. */
static int next_stretches(const Products *call, Int room, Stretch *next, Stretch *found) {
    int count = 0;
    for (; room && next->term < call->count; count++) {
        Int whole = call->terms[next->term].depth, depth = MIN(whole - next->start, room * PAIR);
        found[count] = (Stretch){next->term, next->start, depth};
        room -= CEILING(depth, PAIR);
        if ((next->start += depth) == whole) next->term++, next->start = 0;
    }
    return count;
}

/* A run on some rows of a left factor. They are `packed` unless their words can be read in place. */
static Run run_on(const Products *call, Stretch stretch, Int row, Int rows, Word *packed) {
    const Matrix *left = &call->terms[stretch.term].left;
    const char *start = element(left, row, stretch.start);
    if (left->type == OWN_TYPE && left->column_step == 1 && stretch.depth % PAIR == 0)
        return (Run){start, left->row_step * ITEM, 4, stretch.depth / PAIR};
    Block block = {start, left->type, stretch.depth, left->column_step, rows, left->row_step};
    pack(packed, STRIP, block);
    return from_packed(packed, STRIP, stretch.depth, NULL);
}

static void products_task(const void *given, Int task, char *scratch) {
    const ProductsJob *job = given;
    const Products *call = job->call;
    Int top = task / job->column_tasks * job->height, rows = MIN(job->height, call->rows - top);
    Int first = task % job->column_tasks * job->width;
    Int columns = MIN(job->width, call->columns - first), step = columns > LANES ? HEIGHT : TALL;
    Word *lefts = (Word *)scratch, *rights = lefts + job->depth * STRIP;
    float *all_sums = (float *)(rights + job->depth * job->width);
    Stretch next = {0}, stretches[MOST_TERMS];
    for (bool is_first = true; next.term < call->count; is_first = false) {
        int count = next_stretches(call, job->depth, &next, stretches);
        Int places[MOST_TERMS + 1] = {0};
        for (int s = 0; s < count; s++) {
            const Matrix *right = &call->terms[stretches[s].term].right;
            places[s + 1] = places[s] + CEILING(stretches[s].depth, PAIR);
            for (Int j = 0; j < columns; j += PANEL) {
                Block block = {
                    element(right, stretches[s].start, first + j), right->type, stretches[s].depth,
                    right->row_step, MIN(PANEL, columns - j), right->column_step,
                };
                pack(rights + j * job->depth + places[s] * PANEL, PANEL, block);
            }
        }
        Run runs[MOST_TERMS];
        for (Int i = 0; i < rows; i += step) {
            for (int s = 0; s < count && i % STRIP == 0; s++)
                runs[s] = run_on(call, stretches[s], top + i, MIN(STRIP, rows - i),
                                 lefts + places[s] * STRIP);
            for (Int j = 0, height = MIN(step, rows - i); j < columns; j += PANEL) {
                float *sums = all_sums + (job->is_deep ? i * job->width + j * step : 0);
                Int width = MIN(PANEL, columns - j);
                bool is_last = next.term == call->count;
                for (int s = 0; s < count; s++)
                    runs[s].panel = rights + j * job->depth + places[s] * PANEL;
                if (is_last) {
                    prefetch(&call->out, top + i, height, first + j);
                    prefetch(&call->base, top + i, height, first + j);
                }
                multiply(runs, count, i % STRIP, height, width, sums, !is_first);
                if (is_last) write_panel(call, sums, top + i, height, first + j, width);
            }
        }
    }
}

/* The size of the pieces when `size` is cut evenly into `count`, as a multiple of `unit`. */
INLINE Int piece(Int size, Int count, Int unit) { return CEILING(CEILING(size, count), unit) * unit; }

static bool products(const void *given) {
    const Products *call = given;
    Int words = 0, threads = thread_count();
    for (Int term = 0; term < call->count; term++) words += CEILING(call->terms[term].depth, PAIR);
    ProductsJob job = {call, .depth = piece(words, CEILING(words, DEEPEST), 1)};
    job.is_deep = words > job.depth;
    Int widest = MAX(MIN(TASK_WORDS / job.depth, WIDEST) / PANEL, 1) * PANEL;
    Int across = CEILING(call->columns, widest), down = CEILING(call->rows, TALLEST);
    // Too few tasks for the threads to share evenly are cut again, by rows where there are enough.
    while (across * down < 8 * threads && across * down % threads) {
        if (call->rows >= 2 * STRIP * (down + 1) || across * PANEL >= call->columns) down++;
        else across++;
    }
    job.height = piece(call->rows, down, HEIGHT), job.width = piece(call->columns, across, PANEL);
    job.column_tasks = CEILING(call->columns, job.width);
    Int sums = job.is_deep ? job.width * (job.height + TALL) : TALL * PANEL;
    Int tasks = CEILING(call->rows, job.height) * job.column_tasks;
    return in_parallel(products_task, &job, tasks, 4 * ((STRIP + job.width) * job.depth + sums));
}
