// Counts calls for tests, and records the work that the stand-in had to skip.
#include <unistd.h>

#include <map>

#include "common.h"

static const bool trace = number("STANDIN_TRACE", "0");
static auto& counters_mutex = *new std::mutex;
static auto& counters = *new std::map<std::string, std::pair<size_t, size_t>>;

void count(const std::string& what, size_t bytes, const void* stream) {
  if (trace)
    fprintf(stderr, "[stand-in %d] %s %zu stream=%p\n", gettid(), what.c_str(), bytes, stream);
  Lock lock(counters_mutex);
  counters[what].first += 1;
  counters[what].second += bytes;
}

extern "C" {

const char* standin_take_counters() {
  static thread_local std::string json;
  Lock lock(counters_mutex);
  json = "{";
  for (auto& [what, n] : counters)
    json += (json.size() > 1 ? ",\"" : "\"") + what + "\":[" + std::to_string(n.first) + "," +
            std::to_string(n.second) + "]";
  counters.clear();
  return (json += "}").c_str();
}

void standin_report_skipped(const char* what) {
  fprintf(stderr, "[stand-in] skipped, so results are wrong: %s\n", what);
  // A file, because tests capture stderr, their children's too.
  if (FILE* log = fopen(env("STANDIN_SKIPPED_LOG", "/dev/null").c_str(), "a")) {
    fprintf(log, "%s, in %s\n", what, env("PYTEST_CURRENT_TEST", "no test").c_str());
    fclose(log);
  }
}

}  // extern "C"
