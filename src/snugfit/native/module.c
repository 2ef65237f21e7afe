/* The Python module of the compiled kernels, and their threads. */

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#ifndef _WIN32
#include <unistd.h>
#endif

#include "native.h"

enum { ALIGNMENT = 64, READ_BYTES = 512 * 1024 };

/* The threads are PyTorch's own, since a second pool would compete with their spinning. This is the
 * entry point of its OpenMP runtime. */
#ifdef _WIN32
typedef void Fork(const void *place, int count, void (*)(int *, int *, void *), ...);
#else
typedef void Fork(void (*)(void *), void *, unsigned, unsigned);
#endif
static Fork *fork_threads;
static _Thread_local Int threads;

typedef struct {
    void (*work)(const void *, Int, char *);
    const void *job;
    Int tasks, bytes, size;
    char *scratch;
    atomic_llong next_thread, next_task;
} Team;

static void take_tasks(void *given) {
    Team *team = given;
    Int thread = team->next_thread++;
    if (thread >= team->size) return;
    char *scratch = team->scratch + thread * team->bytes;
    for (Int task; (task = team->next_task++) < team->tasks;) team->work(team->job, task, scratch);
}

#ifdef _WIN32
static void join_team(int *global_number, int *own_number, void *team) { take_tasks(team); }

static void run_team(Team *team) {
    static const struct {
        int32_t flags[4];
        const char *source;
    } place = {{0, 2}, ";snugfit;run_team;0;0;;"};
    fork_threads(&place, 1, join_team, team);
}
#else
static void run_team(Team *team) { fork_threads(take_tasks, team, team->size, 0); }
#endif

Int thread_count(void) { return threads; }

bool in_parallel(void (*work)(const void *, Int, char *), const void *job, Int tasks, Int bytes) {
    // A smaller team would make the runtime end some of its threads.
    Int count = tasks > 1 ? threads : 1;
    Team team = {work, job, tasks, (bytes / ALIGNMENT + 1) * ALIGNMENT, count};
    char *memory = malloc(count * team.bytes + ALIGNMENT);
    if (!memory) return false;
    team.scratch = memory + ALIGNMENT - (uintptr_t)memory % ALIGNMENT;
    if (count > 1) run_team(&team);
    else take_tasks(&team);
    free(memory);
    return true;
}

static int add_set(PyObject *sets, const char *name, const Kernels *kernels) {
    PyObject *address = PyLong_FromVoidPtr((void *)kernels);
    int status = address ? PyDict_SetItemString(sets, name, address) : -1;
    Py_XDECREF(address);
    return status;
}

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *sets = PyDict_New();
    int status = sets ? add_set(sets, "portable", &portable) : -1;
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
    if (!status && HAS("avx2") && HAS("fma")) status = add_set(sets, "avx2", &avx2);
    if (!status && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl")) {
        status = add_set(sets, "avx512", &avx512);
        if (!status && HAS("avx512bf16"))
            status = add_set(sets, "avx512_bfloat16", &avx512_bfloat16);
    }
#endif
    if (status) Py_CLEAR(sets);
    return sets;
}

static PyObject *use_threads_of(PyObject *module, PyObject *address) {
    fork_threads = (Fork *)PyLong_AsVoidPtr(address);
    if (PyErr_Occurred()) return NULL;
    Py_RETURN_NONE;
}

static PyObject *run(PyObject *module, PyObject *args) {
    unsigned long long set;
    int kernel, count;
    const char *packed;
    Py_ssize_t size;
    union {
        Products products;
        Attention attention;
        Elementwise elementwise;
        CrossEntropy cross_entropy;
        Adam adam;
        Sum sum;
        Blocks blocks;
        Lookup lookup;
        Scan scan;
    } call;
    if (!PyArg_ParseTuple(args, "Kiiy#", &set, &kernel, &count, &packed, &size)) return NULL;
    if (size > (Py_ssize_t)sizeof call) return PyErr_Format(PyExc_ValueError, "too many operands");
    memset(&call, 0, sizeof call);
    memcpy(&call, packed, size);
    threads = fork_threads ? count : 1;
    bool is_done;
    Py_BEGIN_ALLOW_THREADS
    is_done = ((bool (*const *)(const void *))(uintptr_t)set)[kernel](&call);
    Py_END_ALLOW_THREADS
    if (!is_done) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

/* So many stretches of `bytes`, which begin `pitch` bytes apart in the file. A task reads `piece`
 * bytes of the target. */
typedef struct {
    int descriptor;
    long long offset, bytes, count, pitch, piece;
    char *target;
    atomic_bool *has_failed;
} Read;

static void read_task(const void *given, Int task, char *scratch) {
    const Read *job = given;
    const Int stop = Py_MIN((task + 1) * job->piece, job->count * job->bytes);
    for (Int at = task * job->piece, bytes; at < stop; at += bytes) {
        Int skipped = at % job->bytes, offset = job->offset + at / job->bytes * job->pitch + skipped;
        bytes = Py_MIN(job->bytes - skipped, stop - at);
#ifndef _WIN32
        if (pread(job->descriptor, job->target + at, bytes, offset) == bytes) continue;
#endif
        *job->has_failed = true;
        return;
    }
}

static PyObject *read_file(PyObject *module, PyObject *args) {
    Py_buffer target;
    int count;
    atomic_bool has_failed = false;
    Read job = {.has_failed = &has_failed};
    if (!PyArg_ParseTuple(args, "iiLLLw*", &count, &job.descriptor, &job.offset, &job.count,
                          &job.pitch, &target))
        return NULL;
    job.target = target.buf, job.bytes = target.len / job.count, threads = fork_threads ? count : 1;
    job.piece = Py_MIN(READ_BYTES, target.len / threads + 1);
    bool is_done;
    Py_BEGIN_ALLOW_THREADS
    is_done = in_parallel(read_task, &job, (target.len + job.piece - 1) / job.piece, 0);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&target);
    return PyBool_FromLong(is_done && !has_failed);
}

static PyMethodDef functions[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, "Those that this CPU has, the best last."},
    {"use_threads_of", use_threads_of, METH_O, "Takes the address of OpenMP's entry point."},
    {"run", run, METH_VARARGS, "run(set, kernel's number, threads, packed call)"},
    {"read", read_file, METH_VARARGS, "read(threads, descriptor, offset, count, pitch, target)"},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "compiled", NULL, -1, functions};

PyMODINIT_FUNC PyInit_compiled(void) { return PyModule_Create(&definition); }
