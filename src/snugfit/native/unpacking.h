/* Turns the quantized weights of other tools into numbers, with the bits that their libraries give.
 *
 * No sum here follows a product that is inexact, so fusing the two changes nothing.
 */

enum { RUN = 256, UNPACKED_IN_A_TASK = 64 * RUN };
/* GGUF's own numbers for its types. */
enum { Q4_0 = 2, Q4_1, Q5_0 = 6, Q5_1, Q8_0, Q2_K = 10, Q3_K, Q4_K, Q5_K, Q6_K, MXFP4 = 39 };

typedef const uint8_t *restrict Codes;

INLINE float from_bits(uint32_t bits) {
    float number;
    memcpy(&number, &bits, 4);
    return number;
}

INLINE float half_at(Codes place) {
    uint32_t bits = place[0] | place[1] << 8, rest = bits & 0x7fff;
    // A subnormal float would be slow, or be taken for zero.
    float size = rest < 0x400 ? rest * 0x1p-24f : from_bits((rest << 13) + (112 << 23));
    if (rest >= 0x7c00) size = rest == 0x7c00 ? INFINITY : NAN;
    return bits >> 15 ? -size : size;
}

INLINE Ints codes_at(Codes place) {
    return (Ints)widened(__builtin_convertvector(*(const Bytes *)place, Halves));
}

INLINE Floats floats(Ints codes) { return __builtin_convertvector(codes, Floats); }

INLINE void store_run(char *target, Int type, const float *numbers, Int count) {
    for (Int i = 0; i < count; i += LANES)
        store(target + i * size_of(type), type, count - i, *(const Floats *)(numbers + i));
}

/* Q4_0 to Q5_1: a scale, perhaps an offset, perhaps each code's fifth bit, and then nibbles. */
INLINE void small_block(Codes block, float *restrict out, const bool has_offset, const int bits) {
    float scale = half_at(block), offset = has_offset ? half_at(block + 2) : 0;
    Codes codes = block + 2 + 2 * has_offset + 4 * (bits == 5);
    uint32_t fifths = 0;
    if (bits == 5) memcpy(&fifths, codes - 4, 4);
    UNROLLED for (int i = 0; i < 32; i += LANES) {
        Ints code = codes_at(codes + i % 16) >> i / 16 * 4 & 15;
        code |= ((int32_t)fifths + (Ints){0}) >> (lane_numbers() + i) << 4 & 16;
        *(Floats *)(out + i) =
            has_offset ? scale * floats(code) + offset : scale * floats(code - (1 << (bits - 1)));
    }
}

INLINE void byte_block(Codes block, float *restrict out) {
    float scale = half_at(block);
    for (int i = 0; i < 32; i += LANES)
        *(Floats *)(out + i) = scale * floats((codes_at(block + 2 + i) ^ 128) - 128);
}

INLINE void mxfp4_block(Codes block, float *restrict out) {
    float scale = from_bits(block[0] < 2 ? 0x200000u << block[0] : (block[0] - 1u) << 23);
    UNROLLED for (int i = 0; i < 32; i += LANES) {
        Ints code = codes_at(block + 1 + i % 16) >> i / 16 * 4;
        // Twice each magnitude is a nibble of this constant.
        Ints size = ((int32_t)0xc8643210 + (Ints){0}) >> 4 * (code & 7) & 15;
        *(Floats *)(out + i) = scale * floats(size * (1 - (code >> 2 & 2)));
    }
}

/* Q4_K and Q5_K: eight groups, each with a scale and an offset of six bits. */
INLINE void offset_block(Codes block, float *restrict out, const int bits) {
    float scale = half_at(block), offset = half_at(block + 2);
    Codes own = block + 4, fifths = block + 16, codes = block + (bits == 5 ? 48 : 16);
    UNROLLED for (int g = 0; g < 8; g++) {
        float step = scale * (g < 4 ? own[g] & 63 : (own[g + 4] & 15) | own[g - 4] >> 6 << 4);
        float least = offset * (g < 4 ? own[g + 4] & 63 : own[g + 4] >> 4 | own[g] >> 6 << 4);
        for (int i = 0; i < 32; i += LANES) {
            Ints code = codes_at(codes + g / 2 * 32 + i) >> g % 2 * 4 & 15;
            if (bits == 5) code |= (codes_at(fifths + i) >> g & 1) << 4;
            *(Floats *)(out + 32 * g + i) = step * floats(code) - least;
        }
    }
}

/* Q2_K, Q3_K and Q6_K: sixteen groups, whose codes have two bits in a plane of their own. */
INLINE void planar_block(Codes block, float *restrict out, const int bits) {
    float scale = half_at(block + (bits == 2 ? 80 : bits == 3 ? 108 : 208));
    float offset = bits == 2 ? half_at(block + 82) : 0;
    Codes plane = block + (bits == 2 ? 16 : bits == 3 ? 32 : 128);
    UNROLLED for (int g = 0; g < 16; g++) {
        const int half = g / 8, quarter = g / 2 % 4, first = g % 2 * 16;
        int own = bits == 2 ? block[g] & 15 : bits == 6 ? (int8_t)block[192 + g] : -32;
        if (bits == 3)
            own += (block[96 + g % 8] >> 4 * half & 15) | (block[104 + g % 4] >> g / 4 * 2 & 3) << 4;
        float step = scale * own, least = bits == 2 ? offset * (block[g] >> 4) : 0;
        for (int i = first; i < first + 16; i += LANES) {
            Ints code = codes_at(plane + 32 * half + i) >> 2 * quarter & 3;
            if (bits == 3) code += ((codes_at(block + i) >> g / 2 & 1) << 2) - 4;
            if (bits == 6)
                code = (code << 4) - 32 +
                       (codes_at(block + 64 * half + quarter % 2 * 32 + i) >> quarter / 2 * 4 & 15);
            *(Floats *)(out + g / 2 * 32 + i) = step * floats(code) - least;
        }
    }
}

static void blocks_task(const void *given, Int task, char *scratch) {
    const Blocks call = *(const Blocks *)given;
    const Int stop = MIN((task + 1) * UNPACKED_IN_A_TASK, call.count);
    Codes block = call.source + task * UNPACKED_IN_A_TASK / call.block_size * call.block_bytes;
    for (Int start = task * UNPACKED_IN_A_TASK; start < stop; start += RUN) {
        float numbers[RUN], *end = numbers + MIN(RUN, stop - start);
        for (float *out = numbers; out < end; out += call.block_size, block += call.block_bytes) {
            switch (call.kind) {
                case Q4_0: small_block(block, out, false, 4); break;
                case Q4_1: small_block(block, out, true, 4); break;
                case Q5_0: small_block(block, out, false, 5); break;
                case Q5_1: small_block(block, out, true, 5); break;
                case Q2_K: planar_block(block, out, 2); break;
                case Q3_K: planar_block(block, out, 3); break;
                case Q4_K: offset_block(block, out, 4); break;
                case Q5_K: offset_block(block, out, 5); break;
                case Q6_K: planar_block(block, out, 6); break;
                case MXFP4: mxfp4_block(block, out); break;
                case Q8_0: byte_block(block, out); break;
            }
        }
        store_run(call.out + start * size_of(call.type), call.type, numbers, end - numbers);
    }
}

static bool unpack_blocks(const void *given) {
    return in_parallel(blocks_task, given,
                       CEILING(((const Blocks *)given)->count, UNPACKED_IN_A_TASK), 0);
}

INLINE void look_up_run(const Lookup *call, Codes codes, Int count, float *restrict out) {
    const float *restrict table = call->table;
    if (call->bits == 8) {
        for (Int i = 0; i < count; i++) out[i] = table[codes[i]];
        return;
    }
    uint8_t nibbles[RUN] = {0};
    const int first = call->is_high_first ? 4 : 0;
    for (Int i = 0; i < count / 2; i++)
        nibbles[2 * i] = codes[i] >> first & 15, nibbles[2 * i + 1] = codes[i] >> (4 - first) & 15;
#if LANES == 16 && !defined(__clang__)
    for (Int i = 0; i < count; i += LANES)
        *(Floats *)(out + i) = __builtin_shuffle(*(const Floats *)table, codes_at(nibbles + i));
#else
    for (Int i = 0; i < count; i++) out[i] = table[nibbles[i]];
#endif
}

INLINE Int rows_in_a_task(const Lookup *call) { return CEILING(UNPACKED_IN_A_TASK, call->columns); }

static void lookup_task(const void *given, Int task, char *scratch) {
    const Lookup call = *(const Lookup *)given;
    const Int height = rows_in_a_task(&call);
    for (Int row = task * height; row < MIN((task + 1) * height, call.rows); row++) {
        const float *scales = call.scales + row * call.groups;
        const float *zeros = call.zeros ? call.zeros + row * call.groups : NULL;
        for (Int start = 0, group = 0; start < call.columns; start += RUN) {
            const Int count = MIN(RUN, call.columns - start), at = row * call.columns + start;
            float numbers[RUN];
            look_up_run(&call, call.codes + at * call.bits / 8, count, numbers);
            for (Int i = 0; call.group_of && i < count; i++) {
                Int own = call.group_of[start + i];
                numbers[i] = (numbers[i] - (zeros ? zeros[own] : 0)) * scales[own];
            }
            for (Int i = 0; !call.group_of && i < count;) {
                const Int end = (group + 1) * call.group_size - start;
                const float zero = zeros ? zeros[group] : 0, scale = scales[group];
                for (Int stop = MIN(end, count); i < stop; i++)
                    numbers[i] = (numbers[i] - zero) * scale;
                group += end <= count;
            }
            store_run(call.out + at * size_of(call.type), call.type, numbers, count);
        }
    }
}

static bool look_up(const void *given) {
    const Lookup *call = given;
    return in_parallel(lookup_task, call, CEILING(call->rows, rows_in_a_task(call)), 0);
}
