/* Attention that never holds more than a block of scores, after FlashAttention (Dao, 2023).
 *
 * A task takes a panel's width of queries as the lanes of its vectors, and goes through the keys
 * that they see, a block at a time. So no sum crosses lanes or threads, and the results do not
 * depend on the number of threads.
 */

/* Turns scores into weights, and brings the earlier sums to the new highest scores. */
static void soften(const Attention *call, const Queries *queries, Int key, Int count,
                   const Workspace *space, Floats *highest, Floats *sums) {
    const float scale = call->scale;
    for (int v = 0; v < space->vectors; v++) {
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
    Queries q;
    find_queries(&q, call, task);
    Workspace space = workspace_in(scratch, call, q.count);
    Floats highest[VECTORS], sums[VECTORS], *totals = (Floats *)space.totals[0];
    for (int v = 0; v < VECTORS; v++) highest[v] = all(-3e38f), sums[v] = all(0);
    clear_totals(&space, 0, call->value_width);
    to_lanes(space.lanes[0], rows_at(&call->query, q.own, call->width), q.count);
    FOR_EACH_BLOCK (q, key, count) {
        bool is_cached = key.position < call->cached;
        Place at = {key.example, key.head, key.position - (is_cached ? 0 : call->cached)};
        Rows keys = rows_at(is_cached ? &call->cached_key : &call->key, at, call->width);
        Rows values =
            rows_at(is_cached ? &call->cached_value : &call->value, at, call->value_width);
        dots(&space, 0, keys, count);
        mask_queries(seen_mask(call), &q, key.position, count, space.scores);
        soften(call, &q, key.position, count, &space, highest, sums);
        mask_queries(kept_mask(call), &q, key.position, count, space.scores);
        add_rows(&space, 0, values, count, space.scores);
    }
    for (int v = 0; v < space.vectors; v++) {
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
