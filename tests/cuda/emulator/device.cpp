#include "tests/cuda/emulator/device.h"

#include <array>
#include <cstring>
#include <map>
#include <memory>
#include <utility>

#include "tests/cuda/emulator/control.h"

CUstream_st::~CUstream_st() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void CUstream_st::enqueue(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  tasks_.push_back(std::move(task));
  ++unfinished_;
  changed_.notify_all();
}

bool CUstream_st::is_idle() {
  const std::scoped_lock lock(mutex_);
  return unfinished_ == 0;
}

void CUstream_st::synchronize() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return unfinished_ == 0; });
}

void CUstream_st::run() {
  for (std::unique_lock lock(mutex_);;) {
    changed_.wait(lock, [this] { return closing_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    const auto batch = std::exchange(tasks_, {});
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    for (const auto& task : batch) task();
    lock.lock();
    unfinished_ -= batch.size();
    changed_.notify_all();
  }
}

namespace hvd::emulator {
namespace {

/// No host can map this.
constexpr CUdeviceptr kFirstAddress = CUdeviceptr{1} << 55;

struct Block {
  int gpu = 0;
  size_t size = 0;
  bool pooled = false;
  bool live = false;
  std::unique_ptr<std::byte[]> memory;
};

struct State {
  std::mutex mutex;
  std::array<std::vector<std::string>, kHost + 1> traces;
  std::map<CUdeviceptr, Block> blocks;
  /// Addresses are never used twice, so a stale one is always caught.
  CUdeviceptr next_address = kFirstAddress;
};

/// Never destroyed, since streams run on while the process exits.
State& state() {
  static auto* const kState = new State;
  return *kState;
}

}  // namespace

void require(bool holds, const std::string& rule) {
  if (holds) return;
  std::fprintf(stderr, "emulated CUDA: broken rule: %s\n", rule.c_str());
  std::abort();
}

bool is_device_address(const void* address) {
  return reinterpret_cast<CUdeviceptr>(address) >= kFirstAddress;
}

void trace(int gpu, std::string entry) {
  const std::scoped_lock lock(state().mutex);
  state().traces.at(gpu).push_back(std::move(entry));
}

std::vector<std::string> take_trace(int gpu) {
  const std::scoped_lock lock(state().mutex);
  return std::exchange(state().traces.at(gpu), {});
}

const char* take_trace_lines(int gpu) {
  thread_local std::string lines;
  lines.clear();
  for (const std::string& entry : take_trace(gpu)) lines += entry + "\n";
  return lines.c_str();
}

size_t pooled_bytes(int gpu) {
  const std::scoped_lock lock(state().mutex);
  size_t total = 0;
  for (const auto& [address, block] : state().blocks)
    total += block.gpu == gpu && block.pooled ? block.size : 0;
  return total;
}

CUdeviceptr reserve(int gpu, size_t size, bool pooled) {
  Block block{gpu, size, pooled, false, std::make_unique_for_overwrite<std::byte[]>(size)};
  std::memset(block.memory.get(), 0x5a, size);
  const std::scoped_lock lock(state().mutex);
  const CUdeviceptr address = state().next_address;
  state().next_address += (size / 512 + 2) * 512;
  state().blocks.emplace(address, std::move(block));
  return address;
}

void commit(CUdeviceptr address) {
  const std::scoped_lock lock(state().mutex);
  state().blocks.at(address).live = true;
}

void release(CUdeviceptr address) {
  const std::scoped_lock lock(state().mutex);
  const auto block = state().blocks.find(address);
  require(block != state().blocks.end() && block->second.live, "only live memory is freed");
  state().blocks.erase(block);
}

std::byte* resolve(const void* address, size_t size) {
  const auto wanted = reinterpret_cast<CUdeviceptr>(address);
  const std::scoped_lock lock(state().mutex);
  const auto next = state().blocks.upper_bound(wanted);
  require(next != state().blocks.begin(), "a device touches only device memory that has not been freed");
  const auto& [start, block] = *std::prev(next);
  require(block.live && wanted + size <= start + block.size, "a device stays within a live allocation");
  return block.memory.get() + (wanted - start);
}

}  // namespace hvd::emulator
