// Sharing numbered tasks between the caller's thread and its helpers.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>

#include "call.h"

#if defined(__SSE__)
#include <xmmintrin.h>
#endif

namespace jplg::JPLG_BUILD {

// As in XLA. Covariances that die away would otherwise spend a long time as slow, subnormal numbers.
class FlushToZero {
 public:
  FlushToZero() : before_(read()) { write(before_ | kBits); }
  FlushToZero(const FlushToZero&) = delete;
  FlushToZero& operator=(const FlushToZero&) = delete;
  ~FlushToZero() { write(before_); }

 private:
#if defined(__SSE__)
  static constexpr std::uint64_t kBits = 0x8040;
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t bits) { _mm_setcsr(static_cast<unsigned>(bits)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kBits = 1 << 24;
  static std::uint64_t read() {
    std::uint64_t bits = 0;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void write(std::uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
  static constexpr std::uint64_t kBits = 0;
  static std::uint64_t read() { return 0; }
  static void write(std::uint64_t /*bits*/) {}
#endif
  std::uint64_t before_;
};

// Each thread that gets a task makes a `Worker(plan)`, and calls its `run(task)`. The caller waits only for
// tasks that were begun, so a busy pool cannot stall it, and a helper that comes late touches only the queue.
template <class Worker, class Plan>
void run_tasks(const Plan& plan, std::int64_t tasks, const Helpers& helpers, int wanted) {
  struct Queue {
    std::atomic<std::int64_t> next{0};
    std::int64_t done = 0;
    std::exception_ptr error;
    std::mutex mutex;
    std::condition_variable finished;
  };
  const auto queue = std::make_shared<Queue>();
  const auto work = [queue, tasks, plan = &plan] {
    std::int64_t task = queue->next++;
    if (task >= tasks) return;
    const FlushToZero flush;
    std::int64_t done = 0;
    std::exception_ptr error;
    try {
      for (Worker worker(*plan); task < tasks; task = queue->next++, ++done) worker.run(task);
    } catch (const std::exception&) {
      error = std::current_exception();
      for (; task < tasks; task = queue->next++) ++done;
    }
    const std::lock_guard lock(queue->mutex);
    queue->done += done;
    if (error) queue->error = error;
    queue->finished.notify_one();
  };
  for (int i = 0; i < std::min(wanted, helpers.count); ++i) helpers.start(work);
  work();
  std::unique_lock lock(queue->mutex);
  queue->finished.wait(lock, [&] { return queue->done == tasks; });
  if (queue->error) std::rethrow_exception(queue->error);
}

}  // namespace jplg::JPLG_BUILD
