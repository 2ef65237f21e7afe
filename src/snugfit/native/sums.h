/* The sum of a vector's squares or magnitudes. Each task's sum has a place of its own, so their
 * total is the same on any number of threads. */

enum { SUM_TASK = 16 * 1024, SUM_CHAINS = 4 };

typedef struct {
    const Sum *call;
    float *parts;
} SumJob;

static void sum_task(const void *given, Int task, char *scratch) {
    const SumJob *job = given;
    const Sum call = *job->call;
    const Int stop = MIN((task + 1) * SUM_TASK, call.count);
    Floats sums[SUM_CHAINS] = {0};
    for (Int start = task * SUM_TASK; start < stop; start += SUM_CHAINS * LANES) {
        UNROLLED for (int chain = 0; chain < SUM_CHAINS; chain++) {
            Int i = start + chain * LANES;
            Floats x = load(call.numbers + 4 * i, FLOAT32, stop - i);
            if (call.subtracted) x -= load(call.subtracted + 4 * i, FLOAT32, stop - i);
            if (call.of_squares) sums[chain] += x * x;
            else sums[chain] += (Floats)((Words)x << 1 >> 1);
        }
    }
    job->parts[task] = total_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

static bool vector_sum(const void *given) {
    const Sum *call = given;
    const Int tasks = CEILING(call->count, SUM_TASK);
    SumJob job = {call, malloc((tasks + 1) * sizeof(float))};
    bool is_done = job.parts && in_parallel(sum_task, &job, tasks, 0);
    *call->total = 0;
    for (Int task = 0; is_done && task < tasks; task++) *call->total += job.parts[task];
    free(job.parts);
    return is_done;
}
