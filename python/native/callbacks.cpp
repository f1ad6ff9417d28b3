// Calls Python from inside a library's allocator. See native.py.
//
// Python alone cannot do this safely. It may collect garbage before a callback's first line, while
// the library holds a mutex that a finalizer needs. A signal can raise there too, before any `try`.
// And it cannot give up waiting for the GIL.

#include "callbacks.h"

extern "C" {
int PyGILState_Ensure();
void PyGILState_Release(int);
void *PyGILState_GetThisThreadState();
PyObject *PyObject_CallFunction(PyObject *, const char *, ...);
PyObject *PyLong_FromVoidPtr(void *);
size_t PyLong_AsSize_t(PyObject *);
PyObject *PyBool_FromLong(long);
int PyObject_IsTrue(PyObject *);
PyObject *PyList_GetItem(PyObject *, long);
int PyList_SetItem(PyObject *, long, PyObject *);
int PySet_Add(PyObject *, PyObject *);
int PySet_Discard(PyObject *, PyObject *);
long PySet_Size(PyObject *);
PyObject *PyErr_Occurred();
void PyErr_Clear();
void PyErr_Fetch(PyObject **, PyObject **, PyObject **);
void PyErr_NormalizeException(PyObject **, PyObject **, PyObject **);
int PyException_SetTraceback(PyObject *, PyObject *);
void Py_IncRef(PyObject *);
void Py_DecRef(PyObject *);

// These need no GIL.
unsigned long PyThread_start_new_thread(void (*)(void *), void *);
void *PyThread_allocate_lock();
int PyThread_acquire_lock_timed(void *, long long microseconds, int interruptible);
void PyThread_release_lock(void *);
void PyThread_free_lock(void *);
void *PyMem_RawMalloc(size_t);
void PyMem_RawFree(void *);
long time(long *);
}

// Filled in by native.py, whose _Python has the same layout.
struct Python {
  PyObject *isenabled, *disable, *enable, *pausers, *was_collecting, *defer;
  long patience_s;
  bool gave_up;
};
EXPORT Python arbiter_python;
Python arbiter_python;
static Python &python = arbiter_python;

static bool call(PyObject *function) {
  PyObject *result = PyObject_CallFunction(function, nullptr);
  bool is_true = result && PyObject_IsTrue(result);
  Py_DecRef(result);
  return is_true;
}

// That can be interrupted in turn. It fails for good only if Python is out of stack or of memory.
static void defer_error() {
  for (int tries = 0; tries < 3 && PyErr_Occurred(); tries++) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    Py_DecRef(PyObject_CallFunction(python.defer, "O", error));
    Py_DecRef(type), Py_DecRef(error), Py_DecRef(traceback);
  }
  PyErr_Clear();
}

size_t call_python(PyObject *callback, size_t bytes, size_t count) {
  int gil = PyGILState_Ensure();
  PyObject *pauser = PyLong_FromVoidPtr(&gil);
  PySet_Add(python.pausers, pauser);
  if (call(python.isenabled)) PyList_SetItem(python.was_collecting, 0, PyBool_FromLong(1));
  call(python.disable);

  Py_IncRef(callback);
  PyObject *result = PyObject_CallFunction(callback, "kk", bytes, count);
  size_t answer = result && PyObject_IsTrue(result) ? PyLong_AsSize_t(result) : 0;
  defer_error();
  Py_DecRef(result), Py_DecRef(callback);

  PySet_Discard(python.pausers, pauser);
  Py_DecRef(pauser);
  if (!PySet_Size(python.pausers) && PyObject_IsTrue(PyList_GetItem(python.was_collecting, 0))) {
    PyList_SetItem(python.was_collecting, 0, PyBool_FromLong(0));
    call(python.enable);
  }
  PyGILState_Release(gil);
  return answer;
}

// A library's own thread may be working for a caller that holds the GIL until it is done. So
// another thread makes its call, and it gives up once nobody has been able to get the GIL for long.

// When a thread began to wait for the GIL, if it still does.
static long probing_since;

static void probe(void *) {
  PyGILState_Release(PyGILState_Ensure());
  __atomic_store_n(&probing_since, 0, __ATOMIC_SEQ_CST);
}

static bool gil_is_stuck() {
  long since = 0, now = time(nullptr);
  if (!__atomic_compare_exchange_n(&probing_since, &since, now, false, __ATOMIC_SEQ_CST,
                                   __ATOMIC_SEQ_CST)) {
    return now - since >= python.patience_s;
  }
  if (PyThread_start_new_thread(probe, nullptr) == -1ul) probing_since = 0;
  return false;
}

struct Errand {
  PyObject *callback;
  size_t bytes, answer;
  void *done;
  int threads;
};

static void leave(Errand *errand) {
  if (__atomic_sub_fetch(&errand->threads, 1, __ATOMIC_SEQ_CST)) return;
  PyThread_free_lock(errand->done);
  PyMem_RawFree(errand);
}

static void run(void *argument) {
  auto errand = static_cast<Errand *>(argument);
  int gil = PyGILState_Ensure();
  // Once its sender has gone, the callback may have too.
  if (__atomic_load_n(&errand->threads, __ATOMIC_SEQ_CST) == 2) {
    errand->answer = call_python(errand->callback, errand->bytes, 0);
  }
  PyGILState_Release(gil);
  PyThread_release_lock(errand->done);
  leave(errand);
}

// Takes the place of the function by which RMM calls a failure callback.
EXPORT bool on_rmm_failure(size_t bytes, PyObject *callback) {
  if (PyGILState_GetThisThreadState()) return call_python(callback, bytes, 0);
  auto errand = static_cast<Errand *>(PyMem_RawMalloc(sizeof(Errand)));
  *errand = {callback, bytes, 0, PyThread_allocate_lock(), 2};
  PyThread_acquire_lock_timed(errand->done, 0, 0);
  bool done = false;
  if (PyThread_start_new_thread(run, errand) == -1ul) {
    leave(errand);
  } else {
    while (!(done = PyThread_acquire_lock_timed(errand->done, 100000, 0)) && !gil_is_stuck()) {
    }
    if (!done) python.gave_up = true;
  }
  bool retry = done && errand->answer;
  leave(errand);
  return retry;
}
