// Jobs run on a pool whose idle workers give way to any other thread, so that processes can share cores.
// Between torch's parallel operators they run on torch's OpenMP workers instead.
#include "parallel.h"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <fstream>
#include <mutex>
#include <optional>
#include <string>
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
struct OpenMp {
  OpenMpParallel parallel = reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  int (*threads)() = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_max_threads"));
};

// On first use, by a BesideTorch: the extension may have loaded long before torch did.
const OpenMp& openmp() {
  static const OpenMp found;
  return found;
}

thread_local int beside_torch = 0;

bool borrows_workers() { return beside_torch > 0 && openmp().parallel != nullptr; }

// Linux's account of the thread that creates this: how long it has run, and how long it has waited for a
// core.
class Account {
 public:
  Account() {
    char thread[64] = {};
    if (readlink("/proc/thread-self", thread, sizeof thread - 1) > 0)
      path_ = "/proc/" + std::string(thread) + "/schedstat";
  }

  // Since the last call.
  bool was_crowded() {
    const int64_t ran = ran_, waited = waited_;
    return std::ifstream(path_) >> ran_ >> waited_ && 4 * (waited_ - waited) > ran_ - ran;
  }

 private:
  std::string path_;
  int64_t ran_ = 0, waited_ = 0;
};

thread_local std::optional<Account> account;
std::atomic<bool> damped{false};

// A spinning OpenMP worker holds a core that another process needs, and the length of its spin is fixed when
// torch loads. But GNU OpenMP all but stops spinning while it has more threads than there are cores. So for
// as long as the calling thread has to queue for a core, a sleeping team makes up that number.
void damp_if_crowded() {
  thread_local Clock::time_point next_look;
  if (damped || Clock::now() < next_look) return;
  next_look = Clock::now() + std::chrono::milliseconds(50);
  if (!account) account.emplace();
  if (!account->was_crowded() || damped.exchange(true)) return;
  std::thread([watched = *account]() mutable {
    // The team lasts as long as this thread.
    openmp().parallel([](void*) {}, nullptr, std::thread::hardware_concurrency() + 1, 0);
    do std::this_thread::sleep_for(std::chrono::milliseconds(500));
    while (watched.was_crowded());
    damped = false;
  }).detach();
}

// Never freed: its workers outlive static destructors.
Pool* pool = new Pool;

// A forked child has none of its parent's threads. dualcast/distributed.py sees to OpenMP's.
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  pool = new Pool;
  damped = false;
  account.reset();
});

}  // namespace

BesideTorch::BesideTorch() {
  ++beside_torch;
  if (openmp().parallel != nullptr && openmp().threads() > 1) damp_if_crowded();
}
BesideTorch::~BesideTorch() { --beside_torch; }

void with_workers(int threads, const std::function<void()>& body) {
  if (threads <= 1 || !borrows_workers() || open_board != nullptr) return body();
  damp_if_crowded();
  Team team{body};
  openmp().parallel(&Team::join, &team, threads, 0);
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
