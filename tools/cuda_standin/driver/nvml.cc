// NVML. It sees every card in PCI order. What others hold of one is put down to the parent process.
#include <unistd.h>

#include "memory.h"

enum { NVML_INVALID_ARGUMENT = 2, NVML_NOT_FOUND = 6, NVML_TOO_FEW = 7, NVML_DRIVER_NOT_LOADED = 9 };
// The driver's own, which NVML counts and CUDA does not.
static const size_t RESERVED = number("STANDIN_RESERVED_MIB", "64") * MIB;

extern "C" {

int nvmlInit_v2() { return 0; }
// pynvml starts here and XLA above, so only Python goes without.
int nvmlInitWithFlags(unsigned) { return number("STANDIN_NVML", "1") ? 0 : NVML_DRIVER_NOT_LOADED; }
int nvmlShutdown() { return 0; }
const char* nvmlErrorString(int) { return "from the stand-in"; }
int nvmlDeviceGetCount_v2(unsigned* out) { return *out = cards().size(), 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card** out) {
  return index < cards().size() ? (*out = &cards()[index], 0) : NVML_INVALID_ARGUMENT;
}
int nvmlDeviceGetHandleByPciBusId_v2(const char* id, Card** out) {
  unsigned bus;
  return sscanf(id, "%*x:%x", &bus) == 1 ? nvmlDeviceGetHandleByIndex_v2(bus - 0xf0, out)
                                         : NVML_NOT_FOUND;
}
int nvmlDeviceGetUUID(Card* card, char* out, unsigned size) {
  return snprintf(out, size, "%s", card->uuid_text().c_str()), 0;
}
int nvmlDeviceGetMemoryInfo(Card* card, unsigned long long* out) {  // total, free, used
  return Lock{memory_mutex}, out[0] = card->total + RESERVED, out[1] = card->total - card->used,
                             out[2] = card->used + RESERVED, 0;
}
struct Process {
  unsigned pid;
  unsigned long long used;
  unsigned instance, compute_instance;
};
int nvmlDeviceGetComputeRunningProcesses_v3(Card* card, unsigned* n, Process* out) {
  Lock lock(memory_mutex);
  std::vector<Process> all;
  if (card->others) all.push_back({unsigned(getppid()), card->others, ~0u, ~0u});
  if (size_t own = card->used - card->others) all.push_back({unsigned(getpid()), own, ~0u, ~0u});
  bool fits = all.size() <= *n;
  if (fits) std::copy(all.begin(), all.end(), out);
  return *n = all.size(), fits ? 0 : NVML_TOO_FEW;
}
int nvmlDeviceGetGraphicsRunningProcesses_v3(Card*, unsigned* n, Process*) { return *n = 0, 0; }
int nvmlDeviceGetCurrPcieLinkGeneration(Card*, unsigned* out) { return *out = 4, 0; }
int nvmlDeviceGetCurrPcieLinkWidth(Card*, unsigned* out) { return *out = 16, 0; }
int nvmlSystemGetDriverVersion(char* out, unsigned size) {
  return snprintf(out, size, "580.0.0"), 0;
}
struct FieldValue {
  unsigned field, scope;
  long long timestamp, latency;
  int type, status;
  unsigned long long value;
};
int nvmlDeviceGetFieldValues(Card*, int n, FieldValue* fields) {  // All zero: no NVLink.
  for (int i = 0; i < n; i++) fields[i].type = 1, fields[i].status = 0, fields[i].value = 0;
  return 0;
}
#define UNSUPPORTED(name) \
  int name() { return 3; }
UNSUPPORTED(nvmlDeviceGetMigMode)
UNSUPPORTED(nvmlDeviceGetNvLinkState)
UNSUPPORTED(nvmlDeviceGetGpuFabricInfoV)
UNSUPPORTED(nvmlDeviceGetNvLinkCapability)

}  // extern "C"
