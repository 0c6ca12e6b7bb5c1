// A stream is a queue with a thread.
#pragma once
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "cards.h"

struct Marker {
  std::mutex mutex;
  std::condition_variable changed;
  bool reached = false;
  Clock::time_point when;
  void reach() {
    Lock lock(mutex);
    reached = true, when = Clock::now();
    changed.notify_all();
  }
  void wait() {
    Lock lock(mutex);
    changed.wait(lock, [&] { return reached; });
  }
  bool done() { return Lock{mutex}, reached; }
};
struct CUevent_st {
  std::mutex mutex;
  std::shared_ptr<Marker> last;
  std::shared_ptr<Marker> latest() { return Lock{mutex}, last; }
};
struct CUstream_st {
  CUcontext context;
  std::mutex mutex;
  std::condition_variable changed;
  struct Item {
    std::function<void()> work;
    std::vector<std::shared_ptr<Marker>> markers;  // Reached as the work leaves the queue.
  };
  std::deque<Item> queue;  // The front stays while it runs.
  bool serving = false, closed = false;

  void push(std::function<void()> work) {
    Lock lock(mutex);
    queue.push_back({std::move(work), {}});
    if (!serving) serving = true, std::thread([this] { serve(); }).detach();
    changed.notify_one();
  }
  void serve() {
    Lock lock(mutex);
    while (changed.wait(lock, [&] { return closed || !queue.empty(); }), !queue.empty()) {
      auto work = std::move(queue.front().work);
      lock.unlock(), work(), work = nullptr, lock.lock();
      // Under the lock, so that whoever a marker wakes finds its work gone.
      for (auto& marker : queue.front().markers) marker->reach();
      queue.pop_front();
    }
    serving = false;
  }
  bool idle() { return Lock{mutex}, queue.empty(); }
  std::shared_ptr<Marker> mark() {
    auto marker = std::make_shared<Marker>();
    Lock lock(mutex);
    if (queue.empty())
      marker->reach();
    else
      queue.back().markers.push_back(marker);
    return marker;
  }
};

CUstream real(CUstream stream);  // Resolves the handles of the default stream.
CUresult drain(CUcontext context);
