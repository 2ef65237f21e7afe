/* Clipping and AdamW in one pass. Numbers that have never had a gradient, as most of an embedding's
 * rows, are only read. */

enum { ADAM_TASK = 32 * 1024 };

INLINE void adam_lanes(const Adam call, Int at, const Int count) {
    Floats gradient = load(call.gradient + at, FLOAT32, count) * (float)call.factor;
    Floats mean = load(call.mean + at, FLOAT32, count);
    Floats square = load(call.square + at, FLOAT32, count), change = {0};
    if (!is_all_zero((Words)gradient | (Words)mean | (Words)square) || !call.epsilon) {
        mean += (gradient - mean) * (float)(1 - call.beta1);
        square = square * (float)call.beta2 + gradient * gradient * (float)(1 - call.beta2);
        store(call.mean + at, FLOAT32, count, mean);
        store(call.square + at, FLOAT32, count, square);
        Floats divisor = root_of(square) * (float)call.correction + (float)call.epsilon;
        change = mean * (float)call.rate / divisor;
    } else if (call.decay == 1) return;
    Floats weight = load(call.weight + at, FLOAT32, count) * (float)call.decay - change;
    store(call.weight + at, FLOAT32, count, weight);
}

static void adam_task(const void *given, Int task, char *scratch) {
    const Adam call = *(const Adam *)given;
    const Int stop = MIN((task + 1) * ADAM_TASK, call.count);
    for (Int i = task * ADAM_TASK; i < stop; i += LANES) adam_lanes(call, 4 * i, stop - i);
}

static bool adam(const void *given) {
    return in_parallel(adam_task, given, CEILING(((const Adam *)given)->count, ADAM_TASK), 0);
}
