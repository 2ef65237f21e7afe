/* The gradients of attention, in two passes: one has queries as its lanes, and the other has keys.
 *
 * That computes each score twice, and in return no two tasks add to the same number.
 */

/* From a score and its weight's gradient, to that weight and the score's gradient. */
INLINE void differentiate(const Workspace *space, Int at, Ints is_seen, Floats sum, Floats dot,
                          float scale) {
    Floats *score = (Floats *)space->scores + at, *slope = (Floats *)space->slopes + at;
    *score = where(is_seen, exponential(*score * scale - sum), all(0));
    *slope = *score * (*slope - dot) * scale;
}

static float dot_of(Rows first, Rows second, Int row) {
    const char *a = first.data + row * first.step * ITEM,
               *b = second.data + row * second.step * ITEM;
    Floats dot = {0};
    for (Int j = 0, left; (left = first.width - j) > 0; j += LANES)
        dot += load(a + j * ITEM, OWN_TYPE, left) * load(b + j * ITEM, OWN_TYPE, left);
    return total_of(dot);
}

static void queries_backward_task(const void *given, Int task, char *scratch) {
    const Attention *call = given;
    const float scale = call->scale;
    Queries q;
    find_queries(&q, call, task);
    Workspace space = workspace_in(scratch, call, q.count);
    Floats sums[VECTORS] = {0}, own_dots[VECTORS] = {0};
    Rows gradients = rows_at(&call->out_gradient, q.own, call->value_width);
    for (Int lane = 0; lane < q.count; lane++) {
        float dot = dot_of(rows_at(&call->out, q.own, call->value_width), gradients, lane);
        ((float *)own_dots)[lane] = *number_at(&call->dots, q.own, lane) = dot;
        ((float *)sums)[lane] = *number_at(&call->sums, q.own, lane);
    }
    if (!call->query_gradient.data) return;
    clear_totals(&space, 0, call->width);
    to_lanes(space.lanes[0], rows_at(&call->query, q.own, call->width), q.count);
    to_lanes(space.lanes[1], gradients, q.count);
    FOR_EACH_BLOCK (q, key, count) {
        Rows keys = rows_at(&call->key, key, call->width);
        dots(&space, 0, keys, count);
        dots(&space, 1, rows_at(&call->value, key, call->value_width), count);
        mask_queries(seen_mask(call), &q, key.position, count, space.scores);
        mask_queries(kept_mask(call), &q, key.position, count, space.slopes);
        for (int v = 0; v < space.vectors; v++) {
            Ints position = (int32_t)key.position + (Ints){0};
            for (Int i = 0; i < count; i++, position += 1) {
                Ints is_seen = is_within(position, q.bounds[v]);
                differentiate(&space, i * VECTORS + v, is_seen, sums[v], own_dots[v], scale);
            }
        }
        add_rows(&space, 0, keys, count, space.slopes);
    }
    write_lanes(rows_at(&call->query_gradient, q.own, call->width), q.count, space.totals[0]);
}

/* Adds what some queries of one head give to the gradients of the keys from `first`. */
static void add_queries(const Attention *call, const Workspace *space, Place query, Int count,
                        Int first) {
    const float scale = call->scale;
    Rows queries = rows_at(&call->query, query, call->width);
    Rows gradients = rows_at(&call->out_gradient, query, call->value_width);
    dots(space, 0, queries, count);
    dots(space, 1, gradients, count);
    mask_keys(seen_mask(call), query, count, first, space->scores);
    mask_keys(kept_mask(call), query, count, first, space->slopes);
    for (Int i = 0; i < count; i++) {
        Span span = span_of(call, query.example, query.position + i);
        Ints bounds[4];
        UNROLLED for (int b = 0; b < 4; b++) bounds[b] = span.bounds[b] + (Ints){0};
        Floats sum = all(*number_at(&call->sums, query, i));
        Floats dot = all(*number_at(&call->dots, query, i));
        for (int v = 0; v < space->vectors; v++) {
            Ints is_seen = is_within(lane_numbers() + (int32_t)(first + v * LANES), bounds);
            differentiate(space, i * VECTORS + v, is_seen, sum, dot, scale);
        }
    }
    mask_keys(kept_mask(call), query, count, first, space->scores);
    add_rows(space, 0, queries, count, space->slopes);
    add_rows(space, 1, gradients, count, space->scores);
}

/* A span that holds those of a block of queries. */
static Span joined_spans(const Attention *call, Int example, Int first) {
    Span all = {{call->keys, 0, call->keys, 0}};
    for (Int query = first; query < MIN(first + PANEL, call->queries); query++) {
        Span span = span_of(call, example, query);
        for (int r = 0; r < 4; r += 2) {
            if (span.bounds[r] >= span.bounds[r + 1]) continue;
            all.bounds[r] = MIN(all.bounds[r], span.bounds[r]);
            all.bounds[r + 1] = MAX(all.bounds[r + 1], span.bounds[r + 1]);
        }
    }
    return all;
}

/* `joined` has a span for each block of each example's queries. */
typedef struct {
    const Attention *call;
    const Span *joined;
} KeysJob;

INLINE bool meets(Span span, Int first, Int stop) {
    const int32_t *b = span.bounds;
    return MAX(b[0], first) < MIN(b[1], stop) || MAX(b[2], first) < MIN(b[3], stop);
}

static void keys_backward_task(const void *given, Int task, char *scratch) {
    const KeysJob *job = given;
    const Attention *call = job->call;
    Int blocks = CEILING(call->keys, PANEL), rest = task / call->key_heads;
    Place own = {rest / blocks, task % call->key_heads, rest % blocks * PANEL};
    Int first = own.position, lanes = MIN(PANEL, call->keys - first);
    Workspace space = workspace_in(scratch, call, lanes);
    Int group = call->heads / call->key_heads;
    const Span *joined = job->joined + own.example * CEILING(call->queries, PANEL);
    clear_totals(&space, 0, call->width), clear_totals(&space, 1, call->value_width);
    to_lanes(space.lanes[0], rows_at(&call->key, own, call->width), lanes);
    to_lanes(space.lanes[1], rows_at(&call->value, own, call->value_width), lanes);
    for (Int query = 0, count; query < call->queries; query += MAX(count, 1)) {
        count = PANEL - query % PANEL;
        if (!meets(joined[query / PANEL], first, first + lanes)) continue;
        for (count = 0; count < MIN(BLOCK, call->queries - query); count++)
            if (!meets(span_of(call, own.example, query + count), first, first + lanes)) break;
        for (Int head = own.head * group; count && head < (own.head + 1) * group; head++)
            add_queries(call, &space, (Place){own.example, head, query}, count, first);
    }
    if (call->key_gradient.data)
        write_lanes(rows_at(&call->key_gradient, own, call->width), lanes, space.totals[0]);
    if (call->value_gradient.data)
        write_lanes(rows_at(&call->value_gradient, own, call->value_width), lanes, space.totals[1]);
}

static bool attention_backward(const void *given) {
    const Attention *call = given;
    Int bytes = workspace_bytes(call), blocks = CEILING(call->queries, PANEL);
    Span *joined = malloc(call->examples * blocks * sizeof(Span));
    if (!joined) return false;
    for (Int block = 0; block < call->examples * blocks; block++)
        joined[block] = joined_spans(call, block / blocks, block % blocks * PANEL);
    Int tasks = call->examples * call->heads * blocks;
    Int key_tasks = call->examples * call->key_heads * CEILING(call->keys, PANEL);
    bool is_done = in_parallel(queries_backward_task, call, tasks, bytes)
                   && in_parallel(keys_backward_task, &(KeysJob){call, joined}, key_tasks, bytes);
    free(joined);
    return is_done;
}
