/* Runs a program of element-wise instructions a chunk at a time, as NumExpr does.
 *
 * A register is a chunk of floats that stays in the first cache, so only the program's operands go
 * through memory. A chunk is several short rows, or a part of a long one unless the program works
 * `by_rows`. No element's result depends on the chunks.
 */

/* Memory would be idle while a chunk is computed, unless a later one were fetched `AHEAD`. */
enum { CHUNK = 1024, CHUNKS_IN_A_TASK = 64, AHEAD = 2 * CHUNK };

typedef struct {
    const Elementwise *call;
    Int rows, height, width, pitch, pieces, chunks;
} ElementwiseJob;

/* `pitch` floats of a register are for each of the chunk's `rows`, which have so many `columns`. */
typedef struct {
    Int rows, columns, pitch, column, indices[CHUNK / LANES][RANK - 1];
} Chunk;

INLINE char *row_of(const Elementwise *call, Int operand, const Chunk *chunk, Int row) {
    const Int *steps = call->operands[operand].steps, *index = chunk->indices[row];
    Int offset =
        index[0] * steps[0] + index[1] * steps[1] + index[2] * steps[2] + chunk->column * steps[3];
    return call->operands[operand].data + offset * size_of(call->operands[operand].type);
}

INLINE void load_rows(const Elementwise *call, Int operand, const Chunk *chunk, float *target,
                      const Int type) {
    const Int columns = chunk->columns;
    for (Int row = 0; row < chunk->rows; row++, target += chunk->pitch) {
        const char *source = row_of(call, operand, chunk, row);
        if (call->operands[operand].steps[RANK - 1]) {
            for (Int j = 0; j < columns; j += LANES) {
                __builtin_prefetch(source + (j + AHEAD) * size_of(type), 0, 2);
                *(Floats *)(target + j) = load(source + j * size_of(type), type, columns - j);
            }
            continue;
        }
        Floats same = all(load(source, type, 1)[0]);
        for (Int j = 0; j < columns; j += LANES) *(Floats *)(target + j) = same;
    }
}

INLINE void store_rows(const Elementwise *call, Int operand, const Chunk *chunk,
                       const float *source, const Int type) {
    const Int columns = call->operands[operand].steps[RANK - 1] ? chunk->columns : 1;
    for (Int row = 0; row < chunk->rows; row++, source += chunk->pitch) {
        char *target = row_of(call, operand, chunk, row);
        for (Int j = 0; j < columns; j += LANES) {
            __builtin_prefetch(target + (j + AHEAD) * size_of(type), 0, 2);
            store(target + j * size_of(type), type, columns - j, *(const Floats *)(source + j));
        }
    }
}

static void sum_rows(const Chunk *chunk, float *target, const float *source, float factor) {
    for (Int row = 0; row < chunk->rows; row++, source += chunk->pitch, target += chunk->pitch) {
        Floats sum = {0};
        for (Int j = 0; j < chunk->columns; j += LANES)
            sum += load((const char *)(source + j), FLOAT32, chunk->columns - j);
        sum = all(total_of(sum) * factor);
        for (Int j = 0; j < chunk->columns; j += LANES) *(Floats *)(target + j) = sum;
    }
}

static void swap_halves(const Chunk *chunk, float *target, const float *source) {
    Int half = chunk->columns / 2;
    for (Int row = 0; row < chunk->rows; row++, source += chunk->pitch, target += chunk->pitch) {
        for (Int j = 0; j < half; j += LANES) {
            Floats front = load((const char *)(source + j), FLOAT32, half - j);
            Floats back = load((const char *)(source + half + j), FLOAT32, half - j);
            store((char *)(target + j), FLOAT32, half - j, back);
            store((char *)(target + half + j), FLOAT32, half - j, front);
        }
    }
}

/* Its operand is usually the same all along a row. */
static void inverse_roots(Floats *target, const Floats *source, Int count) {
    Floats last = all(1), root = last;
    for (Int i = 0; i < count; i++) {
        Floats x = source[i];
        if (memcmp(&x, &last, sizeof x)) root = 1 / root_of(last = x);
        target[i] = root;
    }
}

#define BY_FOURS _Pragma("GCC unroll 4")
#define EACH(formula) \
    BY_FOURS for (Int i = 0; i < count; i++) out[i] = formula; \
    break

static void run_program(const Elementwise *call, const Chunk *chunk, float *registers, Int size) {
    const Int count = chunk->rows * chunk->pitch / LANES;
    for (const struct Instruction *step = call->program; step < call->program + call->length;
         step++) {
        Floats *out = (Floats *)(registers + step->target * size);
        const Floats *a = (Floats *)(registers + step->first * size),
                     *b = (Floats *)(registers + step->second * size);
        const float factor = step->factor, offset = step->offset;
        switch (step->code) {
        case LOAD:
            if (call->operands[step->first].type == FLOAT32)
                load_rows(call, step->first, chunk, (float *)out, FLOAT32);
            else if (call->operands[step->first].type == BYTE)
                load_rows(call, step->first, chunk, (float *)out, BYTE);
            else load_rows(call, step->first, chunk, (float *)out, BFLOAT16);
            break;
        case STORE:
            if (call->operands[step->target].type == FLOAT32)
                store_rows(call, step->target, chunk, (float *)a, FLOAT32);
            else store_rows(call, step->target, chunk, (float *)a, BFLOAT16);
            break;
        case ROUND: EACH(rounded(a[i]));
        case ADD: EACH(a[i] + b[i] * factor);
        case MULTIPLY: EACH(a[i] * b[i]);
        case DIVIDE: EACH(a[i] / b[i]);
        case AFFINE: EACH(a[i] * factor + offset);
        case EXP: EACH(exponential(a[i]));
        case SIGMOID: EACH(where(a[i] < -87, all(0), 1 / (1 + exponential(-a[i]))));
        case NORMAL: EACH(normal(a[i]));
        case RSQRT: inverse_roots(out, a, count); break;
        case SUM: sum_rows(chunk, (float *)out, (const float *)a, factor); break;
        case SWAP: swap_halves(chunk, (float *)out, (const float *)a); break;
        }
    }
}

static void elementwise_task(const void *given, Int task, char *scratch) {
    const ElementwiseJob *job = given;
    const Int *shape = job->call->shape, stop = MIN((task + 1) * CHUNKS_IN_A_TASK, job->chunks);
    Chunk chunk;
    for (Int number = task * CHUNKS_IN_A_TASK; number < stop; number++) {
        Int first = number / job->pieces * job->height;
        chunk.rows = MIN(job->height, job->rows - first),
        chunk.column = number % job->pieces * job->width;
        chunk.columns = MIN(job->width, shape[3] - chunk.column);
        chunk.pitch = CEILING(chunk.columns, LANES) * LANES;
        Int index[] = {first / shape[2] / shape[1], first / shape[2] % shape[1], first % shape[2]};
        for (Int row = 0; row < chunk.rows; row++) {
            memcpy(chunk.indices[row], index, sizeof index);
            for (int axis = 2; ++index[axis] == shape[axis] && axis; axis--) index[axis] = 0;
        }
        run_program(job->call, &chunk, (float *)scratch, job->height * job->pitch + LANES);
    }
}

static bool elementwise(const void *given) {
    const Elementwise *call = given;
    const Int *shape = call->shape;
    ElementwiseJob job = {call, shape[0] * shape[1] * shape[2]};
    job.pieces = call->by_rows ? 1 : CEILING(shape[3], CHUNK);
    job.pitch = CEILING(CEILING(shape[3], job.pieces), LANES) * LANES;
    job.width = MIN(job.pitch, shape[3]), job.height = MAX(CHUNK / job.pitch, 1);
    job.pieces = CEILING(shape[3], job.width);
    job.chunks = CEILING(job.rows, job.height) * job.pieces;
    Int bytes = 4 * call->registers * (job.height * job.pitch + LANES);
    return in_parallel(elementwise_task, &job, CEILING(job.chunks, CHUNKS_IN_A_TASK), bytes);
}
