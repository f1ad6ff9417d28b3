// Stand-ins for four virtual methods of PyTorch's CUDA allocator. See torch_patch.py.
//
// Python cannot catch a C++ exception and repeat the call, which is why this exists.

#include "callbacks.h"

namespace c10 {
// A handler is matched by the type's name. OutOfMemoryError derives from this one, which PyTorch
// throws in its place where NVML cannot describe the card, as on MIG.
struct Error {};

// A type with a destructor is returned through the caller's memory, so its size is not needed.
struct DataPtr {
  ~DataPtr();
};
}  // namespace c10

// Filled in by torch_patch.py, whose _Links has the same layout.
struct Links {
  c10::DataPtr (*allocate)(void *, size_t);
  void *(*raw_alloc)(void *, size_t);
  void *(*raw_alloc_with_stream)(void *, size_t, void *);
  void (*cacheInfo)(void *, signed char, size_t *);

  // They return whether to go on, whether to try again, and the size to use.
  PyObject *on_use, *on_failure, *on_search;

  volatile bool expects_use;
};
EXPORT Links arbiter_links;
Links arbiter_links;
static Links &links = arbiter_links;

template <typename Allocate>
static auto retrying(size_t bytes, Allocate allocate) {
  if (links.expects_use && bytes) {
    links.expects_use = false;
    // An impossible size throws, so that the callback's own error can be raised.
    if (!call_python(links.on_use, bytes, 0)) return allocate(size_t{1} << 60);
  }
  for (int failures = 1;; failures++) {
    try {
      return allocate(bytes);
    } catch (const c10::Error &) {
      if (!call_python(links.on_failure, bytes, failures)) throw;
    }
  }
}

EXPORT c10::DataPtr patched_allocate(void *self, size_t bytes) {
  return retrying(bytes, [=](size_t n) { return links.allocate(self, n); });
}

EXPORT void *patched_raw_alloc(void *self, size_t bytes) {
  return retrying(bytes, [=](size_t n) { return links.raw_alloc(self, n); });
}

EXPORT void *patched_raw_alloc_with_stream(void *self, size_t bytes, void *stream) {
  return retrying(bytes, [=](size_t n) { return links.raw_alloc_with_stream(self, n, stream); });
}

// cudnn.benchmark calls this to learn how large a workspace it may try.
EXPORT void patched_cacheInfo(void *self, signed char device, size_t *largest_bytes) {
  links.cacheInfo(self, device, largest_bytes);
  if (size_t bytes = call_python(links.on_search, *largest_bytes, 0)) *largest_bytes = bytes;
}
