/* PyTorch's Bernoulli draws, from its own Mersenne Twister (Matsumoto and Nishimura, 1998), in
 * loops that a compiler can vectorise. Optional: `dropout.py` checks it against PyTorch before use.
 */

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>

enum { WORDS = 624, SHIFT = 397 };

#if defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__)
#define FOR_EACH_PROCESSOR __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_PROCESSOR
#endif

static inline uint32_t twisted(uint32_t word, uint32_t next, uint32_t far) {
    uint32_t joined = (word & 0x80000000u) | (next & 0x7fffffffu);
    return far ^ (joined >> 1) ^ ((0u - (next & 1u)) & 0x9908b0dfu);
}

FOR_EACH_PROCESSOR static void renew(uint32_t *state) {
    for (int i = 0; i < WORDS - SHIFT; i++)
        state[i] = twisted(state[i], state[i + 1], state[i + SHIFT]);
    for (int i = WORDS - SHIFT; i < WORDS - 1; i++)
        state[i] = twisted(state[i], state[i + 1], state[i + SHIFT - WORDS]);
    state[WORDS - 1] = twisted(state[WORDS - 1], state[0], state[SHIFT - 1]);
}

static inline uint32_t tempered(uint32_t word) {
    word ^= word >> 11;
    word ^= (word << 7) & 0x9d2c5680u;
    word ^= (word << 15) & 0xefc60000u;
    return word ^ (word >> 18);
}

/* A draw takes 21 bits of one word and all 32 of the next, and is 1 if they are below the limit. */
FOR_EACH_PROCESSOR static void compare(const uint32_t *restrict words, uint8_t *restrict out,
                                       Py_ssize_t count, uint64_t limit) {
    uint32_t high_limit = (uint32_t)(limit >> 32), low_limit = (uint32_t)limit;
    for (Py_ssize_t i = 0; i < count; i++) {
        uint32_t high = tempered(words[2 * i]) & 0x1fffffu, low = tempered(words[2 * i + 1]);
        out[i] = (high < high_limit) | ((high == high_limit) & (low < low_limit));
    }
}

static int fill(uint32_t *state, int used, uint8_t *out, Py_ssize_t count, uint64_t limit) {
    while (count) {
        Py_ssize_t run = (WORDS - used) / 2;
        if (used == WORDS) {
            renew(state);
            used = 0;
        } else if (!run) {
            uint32_t pair[2] = {state[WORDS - 1]};
            renew(state);
            pair[1] = state[0];
            compare(pair, out, run = used = 1, limit);
        } else {
            run = run < count ? run : count;
            compare(state + used, out, run, limit);
            used += 2 * (int)run;
        }
        out += run;
        count -= run;
    }
    return used;
}

static PyObject *draw(PyObject *module, PyObject *args) {
    Py_buffer state, out;
    int used;
    unsigned long long limit;
    if (!PyArg_ParseTuple(args, "w*iw*K", &state, &used, &out, &limit)) return NULL;
    int is_valid = state.len == WORDS * sizeof(uint32_t) && used >= 0 && used <= WORDS;
    if (is_valid) {
        Py_BEGIN_ALLOW_THREADS
        used = fill(state.buf, used, out.buf, out.len, limit);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&state);
    PyBuffer_Release(&out);
    return is_valid ? PyLong_FromLong(used)
                    : PyErr_Format(PyExc_ValueError, "not a twister's state");
}

static PyMethodDef functions[] = {
    {"draw", draw, METH_VARARGS, "draw(words, used, out, limit) -> how many words are now used"},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "twister", NULL, 0, functions};

PyMODINIT_FUNC PyInit_twister(void) { return PyModule_Create(&definition); }
