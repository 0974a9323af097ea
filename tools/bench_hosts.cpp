// Times four collectives of the C++ API and MPI's blocking ones in turns, for jobs on many hosts.
// docs/performance.md says how to build and read it.
//
//     mpirun -H ... ./bench_hosts [allreduce|allgather|reducescatter|broadcast ...] [BYTES...]

#include <hvdcpp/hvdcpp.h>
#include <mpi.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>

namespace {

constexpr std::array<std::string_view, 4> kOperations{"allreduce", "allgather", "reducescatter", "broadcast"};
constexpr size_t kLargestBytes = size_t{1} << 30;
constexpr size_t kTurnsEach = 3;
/// A turn moves at least this much, so that the burst that a rate limit allows does not count.
constexpr size_t kBytesInTurn = size_t{8} << 20;

using Call = std::function<void()>;

/// The slowest rank's milliseconds for a call.
double time_turn(const Call& call, size_t calls) {
  MPI_Barrier(MPI_COMM_WORLD);
  const auto start = std::chrono::steady_clock::now();
  for (size_t done = 0; done < calls; ++done) call();
  double taken = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  MPI_Allreduce(MPI_IN_PLACE, &taken, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return taken / static_cast<double>(calls);
}

/// Our call and MPI's, which both read `in` and write `out`. An allgather reads only a share, and a
/// reducescatter writes only one.
std::array<Call, 2> calls_for(hvd::Runtime& runtime, std::string_view operation, std::span<float> in,
                              std::span<float> out) {
  const auto count = static_cast<int>(in.size());
  const int share = count / runtime.size();
  if (operation == "allreduce") {
    return {[=, &runtime] { runtime.allreduce(in, out, {.op = hvd::Op::kSum}); },
            [=] { MPI_Allreduce(in.data(), out.data(), count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); }};
  }
  if (operation == "allgather") {
    return {
        [=, &runtime] { runtime.allgather(in.first(share), out); },
        [=] { MPI_Allgather(in.data(), share, MPI_FLOAT, out.data(), share, MPI_FLOAT, MPI_COMM_WORLD); }};
  }
  if (operation == "reducescatter") {
    return {
        [=, &runtime] { runtime.reducescatter(in, out.first(share), {.op = hvd::Op::kSum}); },
        [=] { MPI_Reduce_scatter_block(in.data(), out.data(), share, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); }};
  }
  return {[=, &runtime] { runtime.broadcast(out, 0); },
          [=] { MPI_Bcast(out.data(), count, MPI_FLOAT, 0, MPI_COMM_WORLD); }};
}

/// Prints a row, and returns whether the two results were equal.
bool race(hvd::Runtime& runtime, std::string_view operation, size_t bytes) {
  const auto ranks = static_cast<size_t>(runtime.size());
  std::vector<float> in(std::max(bytes / sizeof(float) / ranks, size_t{1}) * ranks);
  for (size_t i = 0; i < in.size(); ++i) in[i] = static_cast<float>(i % 251 + 1 + runtime.rank());
  std::vector<float> out(in.size());
  const std::array<Call, 2> calls = calls_for(runtime, operation, in, out);
  std::array<std::vector<float>, 2> results;
  for (size_t side = 0; side < 2; ++side) {
    std::ranges::copy(in, out.begin());
    calls[side]();
    results[side] = out;
  }
  const bool is_right = !runtime.any_rank(results[0] != results[1]);
  std::array<std::array<double, kTurnsEach>, 2> times{};
  for (size_t turn = 0; turn < kTurnsEach; ++turn) {
    for (size_t side = 0; side < 2; ++side)
      times[side][turn] = time_turn(calls[side], std::clamp<size_t>(kBytesInTurn / bytes, 1, 128));
  }
  for (auto& turns : times) std::ranges::sort(turns);
  const double ours = times[0][kTurnsEach / 2];
  const double mpi = times[1][kTurnsEach / 2];
  if (runtime.rank() == 0) {
    std::printf("%-13s  %10zu  %11.2f  %10.2f  %12.2f  %7s\n", std::string(operation).c_str(),
                in.size() * sizeof(float), ours, mpi, ours / mpi, is_right ? "OK" : "WRONG");
    std::fflush(stdout);
  }
  return is_right;
}

int race_all(std::span<const std::string_view> operations, std::span<const size_t> sizes) try {
  hvd::Runtime runtime;
  int ranks = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  if (ranks != runtime.size())
    throw std::runtime_error("MPI does not see the job's ranks. Start it with its own mpirun.");
  if (runtime.rank() == 0)
    std::puts("# operation      size (B)  hvdcpp (ms)    MPI (ms)  hvdcpp / MPI  results");
  bool are_right = true;
  for (const std::string_view operation : operations) {
    for (const size_t bytes : sizes) are_right &= race(runtime, operation, bytes);
  }
  return are_right ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "bench_hosts: %s\n", error.what());
  return MPI_Abort(MPI_COMM_WORLD, 1);
}

}  // namespace

int main(int argc, char** argv) {
  std::vector<std::string_view> operations;
  std::vector<size_t> sizes;
  for (const char* text : std::span(argv, argc).subspan(1)) {
    char* rest = nullptr;
    const size_t bytes = std::strtoul(text, &rest, 10);
    if (std::ranges::find(kOperations, text) != kOperations.end()) {
      operations.emplace_back(text);
    } else if (*rest == '\0' && bytes > 0 && bytes <= kLargestBytes) {
      sizes.push_back(bytes);
    } else {
      std::fprintf(stderr,
                   "bench_hosts: '%s' is neither allreduce, allgather, reducescatter or broadcast, nor a "
                   "number of bytes up to 1 GiB.\n",
                   text);
      return 2;
    }
  }
  if (operations.empty()) operations.assign(kOperations.begin(), kOperations.end());
  if (sizes.empty()) sizes = {64 << 10, 1 << 20, 16 << 20};
  int threading = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &threading);
  const int code = race_all(operations, sizes);
  MPI_Finalize();
  return code;
}
