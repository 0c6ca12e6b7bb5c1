// The little that XLA asks of CUDA's runtime and of cuDNN.
#include "memory.h"

enum { CUDNN_STATUS_INTERNAL_ERROR = 4000 };

extern "C" {

int cudaRuntimeGetVersion(int* out) { return *out = CUDA_VERSION, 0; }
int cudaDriverGetVersion(int* out) { return *out = CUDA_VERSION, 0; }
int cudaGetDeviceCount(int* out) { return *out = visible().size(), 0; }
int cudaGetLastError() { return 0; }
int cudaPeekAtLastError() { return 0; }
const char* cudaGetErrorString(int) { return "from the stand-in"; }
const char* cudaGetErrorName(int) { return "cudaErrorUnknown"; }
int cudaStreamSynchronize(CUstream s) { return cuStreamSynchronize(s); }

// XLA compiles nothing without a cuDNN handle, though it need not use it.
size_t cudnnGetVersion() { return 99900; }
int cudnnGetProperty(int which, int* out) { return *out = which == 0 ? 9 : which == 1 ? 99 : 0, 0; }
int cudnnCreate(void** out) {
  return has_room_for("STANDIN_CUDNN_MIB") ? (*out = new char, 0) : CUDNN_STATUS_INTERNAL_ERROR;
}
const char* cudnnGetErrorString(int) { return "CUDNN_STATUS_INTERNAL_ERROR"; }
int cudnnDestroy(void*) { return 0; }
int cudnnSetStream(void*, CUstream) { return 0; }

}  // extern "C"
