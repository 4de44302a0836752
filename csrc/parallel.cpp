// Jobs run on a pool whose idle workers give way to any other thread, so that processes can share cores.
// Between torch's parallel operators they run on torch's OpenMP workers instead.
#include "parallel.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <fstream>
#include <future>
#include <mutex>
#include <optional>
#include <thread>

namespace dualcast {
namespace {

using Clock = std::chrono::steady_clock;

// A caller keeps its core for about as long as a running worker needs to end a task.
constexpr auto kCallerSpin = std::chrono::microseconds(50);
constexpr auto kWorkerSpin = std::chrono::microseconds(2);
// A worker stays awake through the Python between the native calls of one forecast.
constexpr auto kAwake = std::chrono::microseconds(500);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Spins, then offers the core to other threads between looks. False if `patience` runs out.
template <typename Condition>
bool wait_until(Condition holds, Clock::duration spin, Clock::duration patience = Clock::duration::max()) {
  const auto start = Clock::now();
  while (!holds()) {
    const auto waited = Clock::now() - start;
    if (waited > patience) return false;
    waited < spin ? relax() : std::this_thread::yield();
  }
  return true;
}

// One job at a time, posted by one thread and claimed task by task by any.
class Board {
 public:
  void post(const Job& job, int threads) {
    job_ = job;
    threads_ = threads;
    unfinished_ = job.tasks;
    unclaimed_ = job.tasks;
  }

  // Ranks count the workers from 1.
  bool needs(int rank) const { return unclaimed_ > 0 && rank < threads_; }

  // job_ is read only after a claim, and cannot change until every claimed task has finished.
  void run_one() {
    int64_t left = unclaimed_;
    while (left > 0 && !unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    if (left == 0) return;
    job_.run(job_.context, job_.tasks - left);
    --unfinished_;
  }

  void finish() {
    while (unclaimed_ > 0) run_one();
    wait_until([&] { return unfinished_ == 0; }, kCallerSpin);
  }

 private:
  Job job_{};
  std::atomic<int> threads_{0};
  std::atomic<int64_t> unclaimed_{0}, unfinished_{0};
};

class Pool {
 public:
  void run(const Job& job, int threads) {
    const std::unique_lock turn(turn_, std::try_to_lock);
    if (!turn) {  // The workers are serving another caller.
      for (int64_t task = 0; task < job.tasks; ++task) job.run(job.context, task);
      return;
    }
    while (workers_ + 1 < threads) std::thread(&Pool::serve, this, ++workers_).detach();
    board_.post(job, threads);
    if (sleepers_ > 0) {
      const std::lock_guard lock(sleep_);
      wake_.notify_all();
    }
    board_.finish();
  }

 private:
  void serve(int rank) {
    const auto needed = [&] { return board_.needs(rank); };
    for (;;) {
      if (!wait_until(needed, kWorkerSpin, kAwake)) {
        std::unique_lock lock(sleep_);
        ++sleepers_;
        wake_.wait(lock, needed);
        --sleepers_;
      }
      while (needed()) board_.run_one();
    }
  }

  Board board_;
  std::mutex turn_, sleep_;
  std::condition_variable wake_;
  int workers_ = 0;
  std::atomic<int> sleepers_{0};
};

// The board of the with_workers call that this thread is inside, if any.
thread_local Board* open_board = nullptr;

// One OpenMP region, in which the caller runs `body` and the other threads serve its board.
struct Team {
  const std::function<void()>& body;
  const std::thread::id caller = std::this_thread::get_id();
  Board board{};
  std::atomic<int> ranks{0};
  std::atomic<bool> done{false};
  std::exception_ptr failure{};

  void lead() {
    open_board = &board;
    try {
      body();
    } catch (...) {
      failure = std::current_exception();
    }
    open_board = nullptr;
    done = true;
  }

  void serve(int rank) {
    while (!done) {
      wait_until([&] { return done || board.needs(rank); }, kWorkerSpin);
      while (board.needs(rank)) board.run_one();
    }
  }

  static void join(void* data) {
    Team& team = *static_cast<Team*>(data);
    std::this_thread::get_id() == team.caller ? team.lead() : team.serve(++team.ranks);
  }
};

// Looked up, not linked, so that the build needs no OpenMP and the process never holds two runtimes.
using OpenMpParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
const OpenMpParallel openmp = reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
const auto openmp_threads = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_max_threads"));

thread_local int beside_torch = 0;

bool borrows_workers() { return beside_torch > 0 && openmp != nullptr; }

// A spinning OpenMP worker holds a core that another process needs, and the length of its spin is fixed when
// torch loads. But GNU OpenMP all but stops spinning while it has more threads than there are cores. So for
// as long as the cores are crowded, a sleeping team makes up that number.
class Damper {
 public:
  void adjust() {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || Clock::now() < next_look_) return;
    next_look_ = Clock::now() + std::chrono::milliseconds(20);
    // The nanoseconds for which this thread has run, and has waited for a core.
    thread_local int64_t last_ran = 0, last_waited = 0;
    int64_t ran = 0, waited = 0;
    if (!(std::ifstream("/proc/thread-self/schedstat") >> ran >> waited) || ran == last_ran) return;
    const bool crowded = 4 * (waited - last_waited) > ran - last_ran;
    last_ran = ran;
    last_waited = waited;
    if (crowded) calm_at_ = Clock::now() + std::chrono::milliseconds(250);
    if (crowded && !team_) {
      std::thread(hold_team, team_.emplace().get_future()).detach();
    } else if (Clock::now() > calm_at_) {
      team_.reset();
    }
  }

 private:
  // A team lasts as long as the thread that started it.
  static void hold_team(std::future<void> released) {
    openmp([](void*) {}, nullptr, std::thread::hardware_concurrency() + 1, 0);
    released.wait();
  }

  std::mutex mutex_;
  Clock::time_point next_look_, calm_at_;
  std::optional<std::promise<void>> team_;
};

// Never freed: their threads outlive static destructors.
Pool* pool = new Pool;
Damper* damper = new Damper;

// A forked child has none of its parent's threads. dualcast/distributed.py sees to OpenMP's.
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  pool = new Pool;
  damper = new Damper;
});

}  // namespace

BesideTorch::BesideTorch() {
  ++beside_torch;
  if (openmp != nullptr && openmp_threads() > 1) damper->adjust();
}
BesideTorch::~BesideTorch() { --beside_torch; }

void with_workers(int threads, const std::function<void()>& body) {
  if (threads <= 1 || !borrows_workers() || open_board != nullptr) return body();
  damper->adjust();
  Team team{body};
  openmp(&Team::join, &team, threads, 0);
  if (team.failure) std::rethrow_exception(team.failure);
}

void run_job(const Job& job, int threads) {
  if (!borrows_workers()) return pool->run(job, threads);
  with_workers(threads, [&] {
    open_board->post(job, threads);
    open_board->finish();
  });
}

}  // namespace dualcast
