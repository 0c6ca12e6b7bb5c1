// The bus and the kernels' delay. Work on one resource of a card takes turns, whatever its stream.
#include "timing.h"

#include <condition_variable>
#include <map>
#include <thread>

struct Timing {  // As in controls.py.
  struct {
    double latency_us, bytes_per_us;  // A rate of 0 is unlimited.
    int held;
  } resources[RESOURCE_COUNT];
  int skip_copies;
};

static auto& mutex = *new std::mutex;
static auto& changed = *new std::condition_variable;
static auto& busy_until = *new std::map<std::pair<Card*, Resource>, Clock::time_point>;
static Timing timing = [] {
  Timing initial{};
  for (auto& resource : initial.resources) resource.latency_us = number("STANDIN_DELAY_US", "0");
  return initial;
}();

std::function<void()> occupy(Card* card, Resource resource, size_t bytes) {
  Lock lock(mutex);
  auto given = timing.resources[resource];
  double us = given.latency_us + (given.bytes_per_us ? bytes / given.bytes_per_us : 0);
  return [=] {
    if (!us && !given.held) return;
    Lock lock(mutex);
    changed.wait(lock, [&] { return !given.held || !timing.resources[resource].held; });
    auto& free_at = busy_until[{card, resource}];
    auto end = free_at =
        std::max(free_at, Clock::now()) + std::chrono::nanoseconds(long(us * 1000));
    lock.unlock();
    std::this_thread::sleep_until(end);
  };
}

bool copies_are_skipped() { return Lock{mutex}, timing.skip_copies; }

extern "C" {

void standin_get_timing(Timing* out) { Lock{mutex}, *out = timing; }
void standin_set_timing(const Timing* wanted) {
  Lock{mutex}, timing = *wanted, changed.notify_all();
}

}  // extern "C"
