/* A sum of matrix products, each element of which is rounded and written once.
 *
 * A task packs some panels, which stay in the second cache, and passes a few rows at a time by all
 * of them. Where panels are in float32, a factor in bfloat16 is widened as it is packed. Rows and
 * depths that are all zero, as a gradient is at a batch's padding, are left out.
 */

enum { DEEPEST = 832, STRIP = 48, TALLEST = 24 * STRIP, TASK_WORDS = 80 * 1024, WIDEST = 256 };

/* A task has `height` rows and `width` columns, and packs a `depth` of words at a time. The `call`
 * counts only the chosen `rows`, which the others follow, and the first term's chosen `depths`. */
typedef struct {
    Products call;
    Chosen rows, depths;
    Int all_rows, height, width, column_tasks, depth, part_words;
    bool is_deep;
} ProductsJob;

typedef struct {
    Int term, start, depth;
} Stretch;

INLINE char *element(const Matrix *matrix, Int row, Int column) {
    Int offset = row * matrix->row_step + column * matrix->column_step;
    return matrix->data + offset * size_of(matrix->type);
}

INLINE void prefetch(const Matrix *matrix, Chosen numbers, Int row, Int rows, Int column) {
    for (Int i = row; matrix->data && i < row + rows; i++)
        for (Int j = column; j < column + PANEL; j += 16)
            __builtin_prefetch(element(matrix, chosen(numbers, i), j));
}

INLINE void write_sums(const ProductsJob *job, const float *sums, Int first, Int rows, Int column,
                       const Int columns, const Int type) {
    const Matrix out = job->call.out, base = job->call.base, bias = job->call.bias;
    for (Int i = 0; i < rows; i++) {
        Int row = chosen(job->rows, first + i);
        char *target = out.data + (row * out.row_step + column) * size_of(type);
        UNROLLED for (Int j = 0; j < MIN(columns, PANEL); j += LANES) {
            Floats x = *(const Floats *)(sums + i * PANEL + j);
            if (bias.data) x += load(element(&bias, 0, column + j), bias.type, columns - j);
            if (base.data) x += load(element(&base, row, column + j), base.type, columns - j);
            store(target + j * size_of(type), type, columns - j, x);
        }
    }
}

static void write_panel(const ProductsJob *job, const float *sums, Int row, Int rows, Int column,
                        Int columns) {
    Int type = job->call.out.type;
    if (columns < PANEL) write_sums(job, sums, row, rows, column, columns, type);
    else if (type == FLOAT32) write_sums(job, sums, row, rows, column, PANEL, FLOAT32);
    else write_sums(job, sums, row, rows, column, PANEL, BFLOAT16);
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

/* Whether a left factor's words can be read where they are. */
INLINE bool is_direct(const Matrix *left, Int depth) {
    return left->type == OWN_TYPE && left->column_step == 1 && depth % PAIR == 0;
}

/* Some columns of a right factor, or of a left factor's transpose. */
static Block block_of(const ProductsJob *job, Matrix factor, Stretch stretch, Int first,
                      Int count) {
    Chosen depths = job->depths ? job->depths + stretch.start : NULL;
    const char *data = element(&factor, depths ? 0 : stretch.start, first);
    Int step = factor.column_step;
    return (Block){data, factor.type, stretch.depth, factor.row_step, count, step, depths};
}

INLINE Matrix transposed(Matrix m) { return (Matrix){m.data, m.type, m.column_step, m.row_step}; }

/* A run on the rows from `row`. A packed factor is packed a strip at a time, in `parts`. */
static Run run_on(const ProductsJob *job, Stretch stretch, Int top, Int row, Int stop,
                  Parts parts) {
    const Matrix *left = &job->call.terms[stretch.term].left;
    if (is_direct(left, job->call.terms[stretch.term].depth)) {
        const char *start = element(left, job->rows ? 0 : row, stretch.start);
        Chosen rows = job->rows ? job->rows + row : NULL;
        return (Run){start, left->row_step * ITEM, 4, stretch.depth / PAIR, NULL, rows};
    }
    Int place = (row - top) % STRIP;
    if (!place) pack(parts, block_of(job, transposed(*left), stretch, row, MIN(STRIP, stop - row)));
    return from_packed(parts.start + place / parts.width * parts.part_words, TALL, stretch.depth,
                       NULL);
}

static void products_task(const void *given, Int task, char *scratch) {
    const ProductsJob *job = given;
    const Products *call = &job->call;
    Int down = task / job->column_tasks, top = down * job->height;
    Int stop = MIN(top + job->height, call->rows), first = task % job->column_tasks * job->width;
    Int columns = MIN(job->width, call->columns - first), step = columns > LANES ? HEIGHT : TALL;
    Word *lefts = (Word *)scratch, *rights = lefts + STRIP / HEIGHT * job->part_words;
    float *all_sums = (float *)(rights + job->depth * job->width);
    Stretch next = {0}, stretches[MOST_TERMS];
    for (bool is_first = true; next.term < call->count; is_first = false) {
        int count = next_stretches(call, job->depth, &next, stretches);
        bool is_last = next.term == call->count;
        Int places[MOST_TERMS + 1] = {0};
        for (int s = 0; s < count; s++) {
            Parts panels = {rights + places[s] * PANEL, PANEL, PANEL, job->depth * PANEL};
            pack(panels,
                 block_of(job, call->terms[stretches[s].term].right, stretches[s], first, columns));
            places[s + 1] = places[s] + CEILING(stretches[s].depth, PAIR);
        }
        for (Int row = top; row < stop; row += step) {
            Run runs[MOST_TERMS];
            for (int s = 0; s < count; s++) {
                Parts parts = {lefts + places[s] * TALL, step, TALL, job->part_words};
                runs[s] = run_on(job, stretches[s], top, row, stop, parts);
            }
            for (Int j = 0, height = MIN(step, stop - row); j < columns; j += PANEL) {
                float *sums = all_sums + (job->is_deep ? (row - top) * job->width + j * step : 0);
                Int width = MIN(PANEL, columns - j);
                for (int s = 0; s < count; s++)
                    runs[s].panel = rights + j * job->depth + places[s] * PANEL;
                if (is_last) {
                    prefetch(&call->out, job->rows, row, height, first + j);
                    prefetch(&call->base, job->rows, row, height, first + j);
                }
                multiply(runs, count, height, width, sums, !is_first);
                if (is_last) write_panel(job, sums, row, height, first + j, width);
            }
        }
    }
    static const float zeros[PANEL];
    Int stride = CEILING(call->rows, job->height);
    for (Int row = call->rows + down; row < job->all_rows; row += stride)
        for (Int j = 0; j < columns; j += PANEL)
            write_panel(job, zeros, row, 1, first + j, MIN(PANEL, columns - j));
}

static bool is_zero(const Matrix *matrix, Int row, Int columns) {
    const char *start = element(matrix, row, 0);
    for (Int j = 0; j < columns; j += 4 * LANES) {
        Words found = {0};
        for (Int i = j; i < MIN(j + 4 * LANES, columns); i += LANES)
            found |= (Words)load(start + i * size_of(matrix->type), matrix->type, columns - i);
        if (!is_all_zero(found)) return false;
    }
    return true;
}

/* Chooses the rows or the depths that add anything, and at least one. */
static void skip_zeros(ProductsJob *job, int32_t *numbers) {
    Products *call = &job->call;
    bool by_rows = true;
    for (Int t = 0; t < call->count; t++)
        by_rows &= is_direct(&call->terms[t].left, call->terms[t].depth);
    Matrix left = transposed(call->terms[0].left), right = call->terms[0].right;
    bool by_depths =
        call->count == 1 && left.column_step == 1 && left.row_step != 1 && right.column_step == 1;
    Int *size = by_rows ? &call->rows : &call->terms[0].depth, kept = 0, end = *size;
    for (Int i = 0; (by_rows || by_depths) && i < *size; i++) {
        bool is_idle =
            by_rows || is_zero(&left, i, call->rows) || is_zero(&right, i, call->columns);
        for (Int t = 0; by_rows && is_idle && t < call->count; t++)
            is_idle = is_zero(&call->terms[t].left, i, call->terms[t].depth);
        numbers[is_idle && i ? --end : kept++] = i;
    }
    if (end < *size) *(by_rows ? &job->rows : &job->depths) = numbers, *size = kept;
}

/* The size of the pieces when `size` is cut evenly into `count`, as a multiple of `unit`. */
INLINE Int piece(Int size, Int count, Int unit) {
    return CEILING(CEILING(size, count), unit) * unit;
}

static bool products(const void *given) {
    ProductsJob job = {*(const Products *)given};
    const Products *call = &job.call;
    int32_t *numbers = malloc(MAX(call->rows, call->terms[0].depth) * sizeof *numbers);
    if (!numbers) return false;
    job.all_rows = call->rows;
    // A narrow product takes little longer than looking for zeros would.
    if (MIN(call->rows, call->columns) >= STRIP) skip_zeros(&job, numbers);
    Int words = 0, threads = thread_count();
    for (Int term = 0; term < call->count; term++) words += CEILING(call->terms[term].depth, PAIR);
    job.depth = piece(words, CEILING(words, DEEPEST), 1), job.is_deep = words > job.depth;
    job.part_words = (job.depth + 2) * TALL;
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
    Int bytes = 4 * (STRIP / HEIGHT * job.part_words + job.width * job.depth + sums);
    Int tasks = CEILING(call->rows, job.height) * job.column_tasks;
    bool is_done = in_parallel(products_task, &job, tasks, bytes);
    free(numbers);
    return is_done;
}
