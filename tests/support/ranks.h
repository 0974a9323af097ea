#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <atomic>
#include <functional>
#include <thread>
#include <vector>

#include "core/runtime.h"
#include "ops/shm/local_peers.h"

/// Ranks as threads of one process, so that the sanitizers see all of them.
namespace hvd::test {

inline std::string unique_job() {
  static std::atomic<int> count = 0;
  return cat("test.", getpid(), ".", ops::Clock::now().time_since_epoch().count(), ".", count++);
}

inline void on_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int index = 0; index < count; ++index) {
    threads.emplace_back([&, index] {
      SCOPED_TRACE(cat("thread ", index, " of ", count));
      try {
        body(index);
      } catch (const std::exception& error) {
        ADD_FAILURE() << error.what();
      }
    });
  }
}

inline ops::shm::RendezvousOptions rendezvous_of(const std::string& job, int rank, int size) {
  return {.job = job, .ranks = ops::RankSet::range(0, size).to_vector(), .self = rank};
}

inline core::Launch launch_of(const std::string& job, int rank, int size) {
  return {.rank = rank, .size = size, .local_size = size, .job = job};
}

inline void on_hosts(int size, const std::function<void(ops::shm::LocalPeers&, int)>& body, int threads = 1) {
  const std::string job = unique_job();
  on_threads(size, [&](int rank) {
    ops::shm::LocalPeers host(rendezvous_of(job, rank, size), threads);
    body(host, rank);
  });
}

inline void on_ranks(int size, const std::function<void(core::Runtime&, int)>& body,
                     const core::Options& options = {}) {
  const std::string job = unique_job();
  on_threads(size, [&](int rank) {
    core::Runtime runtime(launch_of(job, rank, size), options);
    body(runtime, rank);
  });
}

/// Whether `condition` comes true. The limit only turns a hang into a failure.
inline bool eventually(const std::function<bool()>& condition) {
  for (const auto end = ops::Clock::now() + std::chrono::seconds(10); ops::Clock::now() < end;) {
    if (condition()) return true;
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  return false;
}

using Floats = std::vector<float>;

inline ops::Tensor view_of(Floats& values) {
  return {.data = reinterpret_cast<std::byte*>(values.data()), .shape = {std::ssize(values)}};
}

inline core::Collective sum_of(Floats& values, std::string name = "", int set = core::kGlobalSet) {
  core::Collective collective{.name = std::move(name), .set = set};
  collective.inputs.push_back(view_of(values));
  return collective;
}

inline core::Handle perform(core::Runtime& runtime, core::Collective collective) {
  core::Handle operation = runtime.submit(std::move(collective), core::Schedule::kOnWait);
  runtime.wait(*operation);
  return operation;
}

inline float sum_over_ranks(core::Runtime& runtime, float value, std::string name = "",
                            int set = core::kGlobalSet) {
  Floats values{value};
  perform(runtime, sum_of(values, std::move(name), set));
  return values[0];
}

/// What a test's interrupt throws, as Python's throws KeyboardInterrupt.
struct Interrupted {};
inline void interrupt() { throw Interrupted(); }

}  // namespace hvd::test
