/* A row's softmax, its loss and its gradient, while the row is in the cache. */

INLINE void cross_entropy_row(const CrossEntropy *call, Int row, Floats *kept, const Int type) {
    const Int columns = call->columns,
              label = ((const Int *)call->labels.data)[row * call->labels.row_step];
    const char *logits = element(&call->logits, row, 0);
    float loss = 0, factor = 0, sum = 1;
    if (label != call->ignored) {
        Floats tops = all(-INFINITY), sums = {0};
        for (Int j = 0; j < columns; j += LANES) {
            Floats x = load(logits + j * size_of(type), type, columns - j);
            kept[j / LANES] = columns - j < LANES ? where(lane_numbers() < (int32_t)(columns - j),
                                                          x, all(-INFINITY))
                                                  : x;
            tops = larger(kept[j / LANES], tops);
        }
        float top = -INFINITY, own = ((float *)kept)[label];
        for (int lane = 0; lane < LANES; lane++) top = MAX(top, tops[lane]);
        for (Int v = 0; v < CEILING(columns, LANES); v++)
            sums += kept[v] = exponential(kept[v] - top);
        sum = total_of(sums), loss = logf(sum) - (own - top);
        ((float *)kept)[label] -= sum;
        if (call->gradient.data) factor = *(const float *)element(&call->factors, row, 0);
    }
    *(float *)element(&call->losses, row, 0) = loss;
    if (!call->gradient.data) return;
    char *gradient = element(&call->gradient, row, 0);
    for (Int j = 0; j < columns; j += LANES) {
        Floats x = {0};
        if (label != call->ignored) x = kept[j / LANES] * (factor / sum);
        store(gradient + j * size_of(type), type, columns - j, x);
    }
}

static void cross_entropy_task(const void *given, Int row, char *scratch) {
    const CrossEntropy *call = given;
    if (call->logits.type == FLOAT32) cross_entropy_row(call, row, (Floats *)scratch, FLOAT32);
    else cross_entropy_row(call, row, (Floats *)scratch, BFLOAT16);
}

static bool cross_entropy(const void *given) {
    const CrossEntropy *call = given;
    return in_parallel(cross_entropy_task, call, call->rows, 4 * (call->columns + LANES));
}
