// What the two halves of the library share. It includes no header of Python, PyTorch or CUDA, so
// one build serves every release.

using size_t = __SIZE_TYPE__;
struct PyObject;

#define EXPORT extern "C" __attribute__((visibility("default")))

// Returns callback(bytes, count), or 0 if that raises. Its error is then raised in the job's code.
size_t call_python(PyObject *callback, size_t bytes, size_t count);
