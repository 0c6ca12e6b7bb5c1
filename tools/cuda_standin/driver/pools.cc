// The stream-ordered allocator. There is one pool a card, which keeps up to its release threshold.
// No other pool can be created: jplace reads the default one, and must fail here if XLA leaves it.
#include "memory.h"
#include "streams.h"

extern "C" {

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* out, CUdevice d) {
  return *out = (CUmemoryPool)&visible()[d], OK;
}
CUresult cuMemPoolSetAccess(CUmemoryPool, const CUmemAccessDesc*, size_t) { return OK; }
CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute which, void* value) {
  if (which == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)
    CUcontext(pool)->card->pool_threshold = *(cuuint64_t*)value;
  return OK;
}
CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute which, void* out) {
  Card* card = CUcontext(pool)->card;
  Lock lock(memory_mutex);
  switch (which) {
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD:
      return *(cuuint64_t*)out = card->pool_threshold, OK;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT:
    case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH:
      return *(cuuint64_t*)out = card->pool_reserved, OK;
    case CU_MEMPOOL_ATTR_USED_MEM_CURRENT:
    case CU_MEMPOOL_ATTR_USED_MEM_HIGH:
      return *(cuuint64_t*)out = card->pool_used, OK;
    default:
      return *(int*)out = 1, OK;
  }
}
CUresult cuMemAllocFromPoolAsync(CUdeviceptr* out, size_t size, CUmemoryPool pool, CUstream) {
  if (!size) return *out = 0, OK;
  Card* card = CUcontext(pool)->card;
  {
    Lock lock(memory_mutex);
    size_t growth = std::max(card->pool_used + size, card->pool_reserved) - card->pool_reserved;
    if (growth > card->total - card->used) return CUDA_ERROR_OUT_OF_MEMORY;
    card->used += growth, card->pool_reserved += growth, card->pool_used += size;
  }
  return count("alloc from pool", size),
         remember({*out = pages(size), size, DEVICE, CUcontext(pool)}), OK;
}
CUresult cuMemFreeAsync(CUdeviceptr base, CUstream s) {
  Block block = block_at(base);
  if (!block.size) return base ? CUDA_ERROR_INVALID_VALUE : OK;
  Card* card = block.context->card;
  {
    Lock lock(memory_mutex);
    card->pool_used -= block.size;
    size_t kept = std::min(card->pool_reserved, std::max(card->pool_used, card->pool_threshold));
    card->used -= card->pool_reserved - kept, card->pool_reserved = kept;
  }
  return real(s)->push([=] { forget(base), munmap((void*)base, block.size); }), OK;
}

}  // extern "C"
