// Streams and events.
#include "streams.h"

#include <map>
#include <set>

static auto& streams_mutex = *new std::mutex;
static auto& streams = *new std::set<CUstream>;

CUstream real(CUstream stream) {
  if (uintptr_t(stream) > 2) return stream;
  static auto& defaults = *new std::map<CUcontext, CUstream>;
  Lock lock(streams_mutex);
  auto& found = defaults[current];
  if (!found) streams.insert(found = new CUstream_st{current});
  return found;
}
CUresult drain(CUcontext context) {
  std::vector<std::shared_ptr<Marker>> markers;
  {
    Lock lock(streams_mutex);
    for (auto stream : streams)
      if (stream->context == context) markers.push_back(stream->mark());
  }
  for (auto& marker : markers) marker->wait();
  return OK;
}

extern "C" {

CUresult cuCtxSynchronize() { return count("context synchronize"), drain(current); }
CUresult cuStreamCreate(CUstream* out, unsigned) {
  return Lock{streams_mutex}, streams.insert(*out = new CUstream_st{current}), OK;
}
CUresult cuStreamCreateWithPriority(CUstream* out, unsigned flags, int) {
  return cuStreamCreate(out, flags);
}
CUresult cuStreamDestroy(CUstream s) {
  Lock{streams_mutex}, streams.erase(s);
  return Lock{s->mutex}, s->closed = true, s->changed.notify_one(), OK;  // The struct is leaked.
}
CUresult cuStreamQuery(CUstream s) { return real(s)->idle() ? OK : CUDA_ERROR_NOT_READY; }
CUresult cuStreamSynchronize(CUstream s) {
  return count("stream synchronize", 0, s), real(s)->mark()->wait(), OK;
}
CUresult cuStreamGetCtx(CUstream s, CUcontext* out) { return *out = real(s)->context, OK; }
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* out) {
  return *out = CU_STREAM_CAPTURE_STATUS_NONE, OK;
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return OK; }
CUresult cuStreamWaitEvent(CUstream s, CUevent event, unsigned) {
  auto marker = event->latest();
  if (marker && !marker->done()) real(s)->push([marker] { marker->wait(); });
  return OK;
}
CUresult cuLaunchHostFunc(CUstream s, CUhostFn function, void* data) {
  return count("host callback", 0, s), real(s)->push([=] { function(data); }), OK;
}
CUresult cuStreamAddCallback(CUstream s, CUstreamCallback function, void* data, unsigned) {
  return count("host callback", 0, s), real(s)->push([=] { function(s, OK, data); }), OK;
}
CUresult cuStreamWriteValue64(CUstream s, CUdeviceptr to, cuuint64_t value, unsigned) {
  return real(s)->push([=] { __atomic_store_n((cuuint64_t*)to, value, __ATOMIC_RELEASE); }), OK;
}
CUresult cuEventCreate(CUevent* out, unsigned) { return count("event"), *out = new CUevent_st, OK; }
CUresult cuEventDestroy(CUevent event) { return delete event, OK; }
CUresult cuEventRecord(CUevent event, CUstream s) {
  auto marker = real(s)->mark();
  return Lock{event->mutex}, event->last = marker, OK;
}
CUresult cuEventQuery(CUevent event) {
  auto marker = event->latest();
  return !marker || marker->done() ? OK : CUDA_ERROR_NOT_READY;
}
CUresult cuEventSynchronize(CUevent event) {
  if (auto marker = event->latest()) marker->wait();
  return OK;
}
CUresult cuEventElapsedTime(float* ms, CUevent start, CUevent end) {
  if (!start->latest() || !end->latest()) return CUDA_ERROR_INVALID_HANDLE;
  if (cuEventQuery(start) || cuEventQuery(end)) return CUDA_ERROR_NOT_READY;
  return *ms = std::chrono::duration<float, std::milli>(end->latest()->when - start->latest()->when)
                   .count(),
         OK;
}

}  // extern "C"
