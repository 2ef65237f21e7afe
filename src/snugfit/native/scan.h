/* Linear attention with a decaying state, with or without the delta rule (Yang et al., 2024).
 *
 * For each position: S *= exp(g); u = v, or with the rule rate * (v - S'k); S += k u'; out = S'q.
 * The state's columns are independent, so a panel of them, which stays in the first cache, goes
 * through the whole sequence. The backward pass keeps the state at the start of each chunk. For
 * each chunk, last first, it takes the state's gradient back and then the state forward again.
 */

enum { SCAN_CHUNK = 64 };

typedef Floats StateRow[VECTORS];

/* One head's panel of so many `columns` from the `first`. */
typedef struct {
    const Scan *call;
    Int example, head, first, columns;
} ScanPanel;

INLINE float *at_position(const Heads *heads, ScanPanel panel, Int position) {
    const Int *steps = heads->steps;
    return (float *)heads->data + panel.example * steps[0] + panel.head * steps[1] +
           position * steps[2];
}

INLINE void load_columns(StateRow row, const Heads *heads, ScanPanel panel, Int position) {
    const float *source = at_position(heads, panel, position) + panel.first;
    UNROLLED for (int j = 0; j < VECTORS; j++) {
        row[j] = load((const char *)(source + j * LANES), FLOAT32, panel.columns - j * LANES);
    }
}

INLINE void store_columns(const Heads *heads, ScanPanel panel, Int position, const StateRow row) {
    memcpy(at_position(heads, panel, position) + panel.first, row, 4 * panel.columns);
}

INLINE float rate_at(ScanPanel panel, Int position) {
    return panel.call->rate.data ? *at_position(&panel.call->rate, panel, position) : 1;
}

INLINE float decay_at(ScanPanel panel, Int position) {
    return expf(*at_position(&panel.call->log_decay, panel, position));
}

INLINE Floats times_row(const StateRow a, const StateRow b) {
    Floats total = a[0] * b[0];
    UNROLLED for (int j = 1; j < VECTORS; j++) total += a[j] * b[j];
    return total;
}

/* Adds the sum of each vector to `count` of the `targets`. Returns the sums times the `weights`. */
INLINE float add_totals(float *targets, const float *weights, Int count, Floats parts[LANES]) {
    transpose((Words *)parts);
    UNROLLED for (int i = 1; i < LANES; i++) parts[0] += parts[i];
    store((char *)targets, FLOAT32, count, parts[0] + load((char *)targets, FLOAT32, count));
    return total_of(parts[0] * load((const char *)weights, FLOAT32, count));
}

/* Keeps each position's `errors`, which are u before the rate, and each chunk's first state in
 * `starts`. With none of those, it writes the results. */
static void scan_forward(ScanPanel panel, StateRow *state, StateRow *errors, StateRow *starts) {
    const Scan *call = panel.call;
    StateRow recalled = {0};
    memset(state, 0, call->width * sizeof *state);
    for (Int t = 0; t < call->length; t++) {
        if (starts && t % SCAN_CHUNK == 0)
            memcpy(starts + t / SCAN_CHUNK * call->width, state, call->width * sizeof *state);
        const float *query = at_position(&call->query, panel, t);
        const float *key = at_position(&call->key, panel, t);
        const float *next = at_position(&call->key, panel, MIN(t + 1, call->length - 1));
        const float decay = decay_at(panel, t), rate = rate_at(panel, t);
        StateRow change, out = {0};
        load_columns(change, &call->value, panel, t);
        UNROLLED for (int j = 0; j < VECTORS; j++) {
            if (call->rate.data) change[j] -= decay * recalled[j];
            if (errors) errors[t][j] = change[j];
            change[j] *= rate, recalled[j] = (Floats){0};
        }
        for (Int i = 0; i < call->width; i++) {
            UNROLLED for (int j = 0; j < VECTORS; j++) {
                Floats number = state[i][j] = decay * state[i][j] + key[i] * change[j];
                out[j] += query[i] * number, recalled[j] += next[i] * number;
            }
        }
        if (!errors) store_columns(&call->out, panel, t, out);
    }
    for (Int i = 0; !errors && i < call->width; i++) store_columns(&call->last, panel, i, state[i]);
}

/* Takes the state's `gradient` to before a position. `forgotten` gets that of what was recalled.
 * Returns the key times its gradient. */
static float gradient_back(ScanPanel panel, Int t, StateRow *gradient, const StateRow error,
                           StateRow forgotten) {
    const Scan *call = panel.call;
    const float *query = at_position(&call->query, panel, t);
    const float *key = at_position(&call->key, panel, t);
    const float decay = decay_at(panel, t), rate = rate_at(panel, t);
    float along_key = 0;
    StateRow given, change, of_change = {0};
    load_columns(given, &call->out_gradient, panel, t);
    UNROLLED for (int j = 0; j < VECTORS; j++) change[j] = rate * error[j];
    for (Int top = 0; top < call->width; top += LANES) {
        Floats parts[LANES] = {0};
        for (Int i = top; i < MIN(top + LANES, call->width); i++) {
            UNROLLED for (int j = 0; j < VECTORS; j++) {
                of_change[j] += key[i] * (gradient[i][j] += query[i] * given[j]);
            }
            parts[i - top] = times_row(gradient[i], change);
        }
        float *target = at_position(&call->key_gradient, panel, t) + top;
        along_key += add_totals(target, key + top, call->width - top, parts);
    }
    if (call->rate.data)
        *at_position(&call->rate_gradient, panel, t) += total_of(times_row(of_change, error));
    StateRow lost;
    UNROLLED for (int j = 0; j < VECTORS; j++) {
        of_change[j] *= rate;
        forgotten[j] = lost[j] = (call->rate.data ? -decay : 0) * of_change[j];
    }
    store_columns(&call->value_gradient, panel, t, of_change);
    for (Int i = 0; i < call->width; i++) {
        UNROLLED for (int j = 0; j < VECTORS; j++) {
            gradient[i][j] = decay * gradient[i][j] + key[i] * lost[j];
        }
    }
    return along_key;
}

/* Takes the state past a position. Returns the query and the key times what their gradients gain. */
static float state_forward(ScanPanel panel, Int t, StateRow *state, const StateRow error,
                           const StateRow forgotten) {
    const Scan *call = panel.call;
    const float *query = at_position(&call->query, panel, t);
    const float *key = at_position(&call->key, panel, t);
    const float decay = decay_at(panel, t), rate = rate_at(panel, t);
    float along = 0;
    StateRow given, change, lost;
    load_columns(given, &call->out_gradient, panel, t);
    UNROLLED for (int j = 0; j < VECTORS; j++) change[j] = rate * error[j], lost[j] = forgotten[j];
    for (Int top = 0, count; (count = call->width - top) > 0; top += LANES) {
        Floats of_key[LANES] = {0}, of_query[LANES] = {0};
        for (Int i = top; i < top + MIN(LANES, count); i++) {
            of_key[i - top] = times_row(state[i], lost);
            UNROLLED for (int j = 0; j < VECTORS; j++) {
                state[i][j] = decay * state[i][j] + key[i] * change[j];
            }
            of_query[i - top] = times_row(state[i], given);
        }
        float *target = at_position(&call->query_gradient, panel, t) + top;
        along += add_totals(target, query + top, count, of_query);
        target = at_position(&call->key_gradient, panel, t) + top;
        if (call->rate.data) along += add_totals(target, key + top, count, of_key);
    }
    return along;
}

/* The decay's gradient is the state times its own. That is computed at the start of a chunk, and
 * from there it changes by the query and the key times theirs. */
static void scan_backward(ScanPanel panel, StateRow *gradient) {
    const Scan *call = panel.call;
    StateRow *forgotten = gradient + call->width, *errors = forgotten + SCAN_CHUNK;
    StateRow *starts = errors + call->length;
    scan_forward(panel, gradient, errors, starts);
    for (Int i = 0; i < call->width; i++) load_columns(gradient[i], &call->last, panel, i);
    for (Int chunk = CEILING(call->length, SCAN_CHUNK) - 1; chunk >= 0; chunk--) {
        const Int first = chunk * SCAN_CHUNK, count = MIN(SCAN_CHUNK, call->length - first);
        StateRow *state = starts + chunk * call->width;
        float along_keys[SCAN_CHUNK];
        for (Int n = count - 1; n >= 0; n--)
            along_keys[n] = gradient_back(panel, first + n, gradient, errors[first + n], forgotten[n]);
        Floats products = {0};
        for (Int i = 0; i < call->width; i++) products += times_row(gradient[i], state[i]);
        double of_decay = total_of(products);
        for (Int n = 0, t = first; n < count; n++, t++) {
            *at_position(&call->decay_gradient, panel, t) += of_decay;
            of_decay += along_keys[n] - state_forward(panel, t, state, errors[t], forgotten[n]);
        }
    }
}

static void scan_task(const void *given, Int task, char *scratch) {
    const Scan *call = given;
    for (Int first = 0; first < call->value_width; first += PANEL) {
        Int columns = MIN(PANEL, call->value_width - first);
        ScanPanel panel = {call, task / call->heads, task % call->heads, first, columns};
        if (call->out_gradient.data) scan_backward(panel, (StateRow *)scratch);
        else scan_forward(panel, (StateRow *)scratch, NULL, NULL);
    }
}

static bool scan(const void *given) {
    const Scan *call = given;
    Int rows = call->width;
    if (call->out_gradient.data) rows += SCAN_CHUNK + call->length + CEILING(call->length, SCAN_CHUNK) * rows;
    return in_parallel(scan_task, call, call->examples * call->heads, rows * sizeof(StateRow));
}
