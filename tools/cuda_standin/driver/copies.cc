// Copies and fills.
#include <atomic>

#include "memory.h"
#include "streams.h"
#include "timing.h"

static std::atomic<uintptr_t> watched_from{0}, watched_to{0};

static std::function<void()> use_bus(const Block& source, const Block& target, size_t size) {
  if (source.kind != DEVICE && target.kind != DEVICE) return [] {};
  if (source.kind != DEVICE) return occupy(target.context->card, UP, size);
  if (target.kind != DEVICE) return occupy(source.context->card, DOWN, size);
  // Within a card, a copy is work for its cores, like a kernel.
  return occupy(source.context->card, source.context == target.context ? KERNELS : PEER, size);
}

// A copy with a pageable side, or between host buffers, holds its caller until it is done. CUDA's
// "API synchronization behavior" allows that. Any other reads its source when its turn comes.
static CUresult transfer(uintptr_t to, uintptr_t from, size_t size, CUstream stream, bool wait) {
  static const char* names[] = {"pageable", "pinned", "device"};
  if (!size) return OK;
  Block source = block_at(from), target = block_at(to);
  bool peer = source.kind == DEVICE && target.kind == DEVICE && source.context != target.context;
  stream = real(stream);
  count(std::string(names[source.kind]) + "->" + (peer ? "peer" : names[target.kind]), size,
        stream);
  if (from >= watched_from && from < watched_to) count("from watched", size, stream);
  stream->push([=, wait_for_bus = use_bus(source, target, size), skip = copies_are_skipped()] {
    wait_for_bus();
    if (!skip) memmove((void*)to, (void*)from, size);
  });
  if (wait || !source.kind || !target.kind || (source.kind != DEVICE && target.kind != DEVICE))
    stream->mark()->wait();
  return OK;
}
template <class T>
static CUresult fill(CUdeviceptr to, T value, size_t n, CUstream stream, bool wait) {
  stream = real(stream);
  count("memset", n * sizeof value, stream);
  stream->push([=] { std::fill_n((T*)to, n, value); });
  if (wait) stream->mark()->wait();
  return OK;
}

extern "C" {

void standin_watch(uintptr_t base, size_t size) { watched_from = base, watched_to = base + size; }

#define COPY(name, async, To, From)                                    \
  CUresult name(To to, From from, size_t n) {                          \
    return transfer(uintptr_t(to), uintptr_t(from), n, nullptr, true); \
  }                                                                    \
  CUresult async(To to, From from, size_t n, CUstream s) {             \
    return transfer(uintptr_t(to), uintptr_t(from), n, s, false);      \
  }
COPY(cuMemcpy, cuMemcpyAsync, CUdeviceptr, CUdeviceptr)
COPY(cuMemcpyHtoD, cuMemcpyHtoDAsync, CUdeviceptr, const void*)
COPY(cuMemcpyDtoH, cuMemcpyDtoHAsync, void*, CUdeviceptr)
COPY(cuMemcpyDtoD, cuMemcpyDtoDAsync, CUdeviceptr, CUdeviceptr)
CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, size_t n,
                           CUstream s) {
  return transfer(to, from, n, s, false);
}
#define FILL(name, async, T)                                                                     \
  CUresult name(CUdeviceptr to, T value, size_t n) { return fill(to, value, n, nullptr, true); } \
  CUresult async(CUdeviceptr to, T value, size_t n, CUstream s) {                                \
    return fill(to, value, n, s, false);                                                         \
  }
FILL(cuMemsetD8, cuMemsetD8Async, unsigned char)
FILL(cuMemsetD16, cuMemsetD16Async, unsigned short)
FILL(cuMemsetD32, cuMemsetD32Async, unsigned)

int cudaMemcpyAsync(void* to, const void* from, size_t n, int, CUstream s) {
  return transfer(uintptr_t(to), uintptr_t(from), n, s, false);
}

}  // extern "C"
