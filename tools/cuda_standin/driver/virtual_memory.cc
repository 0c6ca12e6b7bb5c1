// Virtual memory management, which XLA's `vmm` allocator uses.
#include <unistd.h>

#include <atomic>

#include "memory.h"

struct Physical {  // From cuMemCreate.
  int file;
  size_t size;
  CUmemAllocationProp properties;
  std::atomic<int> references{1};
};

extern "C" {

CUresult cuMemGetAllocationGranularity(size_t* out, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return *out = 2 * MIB, OK;
}
CUresult cuMemAddressReserve(CUdeviceptr* out, size_t size, size_t alignment, CUdeviceptr,
                             unsigned long long) {
  alignment = std::max(alignment, 2 * MIB);
  uintptr_t base = pages(size + alignment, PROT_NONE);
  return *out = (base + alignment - 1) / alignment * alignment,
         base ? OK : CUDA_ERROR_OUT_OF_MEMORY;
}
CUresult cuMemAddressFree(CUdeviceptr base, size_t size) { return munmap((void*)base, size), OK; }
static Card* card_of(const CUmemAllocationProp& p) {
  return p.location.type == CU_MEM_LOCATION_TYPE_DEVICE ? visible()[p.location.id].card : nullptr;
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* out, size_t size, const CUmemAllocationProp* p,
                     unsigned long long) {
  if (p->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) return CUDA_ERROR_NOT_SUPPORTED;
  if (card_of(*p) && !charge(card_of(*p), size)) return CUDA_ERROR_OUT_OF_MEMORY;
  int file = memfd_create("standin", MFD_CLOEXEC);
  if (file < 0 || ftruncate(file, size)) return CUDA_ERROR_OPERATING_SYSTEM;
  count(card_of(*p) ? "alloc device" : "alloc pinned", size);
  return *out = uintptr_t(new Physical{file, size, *p}), OK;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  auto* memory = (Physical*)handle;
  if (--memory->references) return OK;
  if (Card* card = card_of(memory->properties))
    charge(card, -memory->size), count("free device", memory->size);
  return close(memory->file), delete memory, OK;
}
CUresult cuMemMap(CUdeviceptr base, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  auto* memory = (Physical*)handle;
  if (mmap((void*)base, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memory->file,
           offset) == MAP_FAILED)
    return CUDA_ERROR_INVALID_VALUE;
  bool device = card_of(memory->properties);
  memory->references++;
  remember({base, size, device ? DEVICE : PINNED,
            device ? &visible()[memory->properties.location.id] : current, handle});
  return OK;
}
CUresult cuMemUnmap(CUdeviceptr base, size_t size) {
  for (uintptr_t at = base; at < base + size;) {
    Block block = forget(at);
    if (!block.size) return CUDA_ERROR_INVALID_VALUE;
    mmap((void*)at, block.size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED,
         -1, 0);
    cuMemRelease(block.handle), at += block.size;
  }
  return OK;
}
CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) { return OK; }
CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* out, void* address) {
  if (!(*out = block_at(uintptr_t(address)).handle)) return CUDA_ERROR_INVALID_VALUE;
  return ((Physical*)*out)->references++, OK;
}
CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* out,
                                                CUmemGenericAllocationHandle handle) {
  return *out = ((Physical*)handle)->properties, OK;
}

}  // extern "C"
