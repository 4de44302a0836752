// Parallel loops cheap enough for regions of ten microseconds.
#pragma once

#include <cstdint>
#include <functional>

namespace dualcast {

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

struct Job {
  int64_t tasks;
  void (*run)(void* context, int64_t task);
  void* context;
};

void run_job(const Job& job, int threads);

// Calls fn(task) once for each task in [0, tasks), on up to `threads` threads including the caller's.
// Threads claim tasks as they become free. fn must not throw or start another threaded loop.
// Safe from several threads and after fork.
template <typename F>
void parallel_for(int64_t tasks, int threads, F fn) {
  if (threads <= 1 || tasks <= 1) {
    for (int64_t task = 0; task < tasks; ++task) fn(task);
    return;
  }
  run_job({tasks, [](void* context, int64_t task) { (*static_cast<F*>(context))(task); }, &fn}, threads);
}

// Runs `body` on the calling thread and keeps the workers at hand until it returns. Wrap a run of many short
// loops in this: each then starts sooner, and none waits for a worker that is off its core and holds no task.
void with_workers(int threads, const std::function<void()>& body);

// While one exists, its thread's loops run on torch's OpenMP workers. Those spin for milliseconds after each
// of torch's parallel operators, and our own would have to fight them for the cores.
struct BesideTorch {
  BesideTorch();
  BesideTorch(const BesideTorch&) = delete;
  ~BesideTorch();
};

}  // namespace dualcast
