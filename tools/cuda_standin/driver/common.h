// What every part of the driver uses. Globals are never destroyed: XLA calls in during exit.
#pragma once
#include <cuda.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>

using Lock = std::unique_lock<std::mutex>;
using Clock = std::chrono::steady_clock;
constexpr CUresult OK = CUDA_SUCCESS;
constexpr size_t MIB = 1 << 20;

inline std::string env(const char* name, const char* otherwise) {
  const char* text = getenv(name);
  return text ? text : otherwise;
}
inline long number(const char* name, const char* otherwise) { return stol(env(name, otherwise)); }

// Adds one call and its bytes to the counter `what`.
void count(const std::string& what, size_t bytes = 0, const void* stream = nullptr);
// Says that a result is wrong because the stand-in left something out. This fails the run.
extern "C" void standin_report_skipped(const char* what);
