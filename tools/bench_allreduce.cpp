// Times the C++ API's all-reduce and MPI_Allreduce in turns. docs/hvdbench.md says how to build and read it.
//
//     mpirun -n 2 ./bench_allreduce [BYTES[+OFFSET]...]

#include <hvdcpp/hvdcpp.h>
#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <span>
#include <vector>

namespace {

constexpr long kElement = sizeof(float);
constexpr long kLargestSize = long{1} << 32;
/// Where glibc's malloc puts a large block.
constexpr long kUsualOffset = 16;
constexpr size_t kTurns = 21;

struct Case {
  long size = 0;
  long offset = kUsualOffset;
};

std::optional<Case> parse_case(const char* text) {
  char* rest = nullptr;
  Case parsed{.size = std::strtol(text, &rest, 10)};
  if (*rest == '+' || *rest == '-') parsed.offset = std::strtol(rest, &rest, 10);
  const bool is_whole = parsed.size % kElement == 0 && parsed.offset % kElement == 0;
  if (*rest != '\0' || parsed.size <= 0 || parsed.size > kLargestSize || !is_whole) return std::nullopt;
  return parsed;
}

/// The floats of a case, within `block`.
std::span<float> place(Case wanted, std::vector<float>& block) {
  const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  block.resize((wanted.size + page) / kElement);
  const uintptr_t gap = (wanted.offset - reinterpret_cast<uintptr_t>(block.data())) % page;
  return std::span(block).subspan(gap / kElement, wanted.size / kElement);
}

/// One library's turns at one case.
template <class Allreduce>
class Contestant {
 public:
  Contestant(std::span<float> values, Allreduce allreduce) : values_(values), allreduce_(allreduce) {}

  /// It leaves zeros, which stay finite however often they are summed.
  bool sums_right(int rank, int ranks) {
    for (size_t i = 0; i < values_.size(); ++i) values_[i] = static_cast<float>(i % 251 + rank);
    allreduce_();
    const int of_ranks = ranks * (ranks - 1) / 2;
    int wrong = 0;
    for (size_t i = 0; i < values_.size(); ++i)
      wrong |= values_[i] != static_cast<float>(i % 251 * ranks + of_ranks);
    std::ranges::fill(values_, 0.0F);
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    return wrong == 0;
  }

  void take_turn(size_t turn) {
    const size_t calls = std::clamp<size_t>((size_t{16} << 20) / values_.size_bytes(), 1, 500);
    allreduce_();  // A warm-up, which also brings the ranks together.
    const auto start = std::chrono::steady_clock::now();
    for (size_t call = 0; call < calls; ++call) allreduce_();
    const std::chrono::duration<double, std::micro> taken = std::chrono::steady_clock::now() - start;
    microseconds_[turn] = taken.count() / static_cast<double>(calls);
  }

  /// The median over the turns of the slowest rank's time for a call.
  double result() {
    MPI_Allreduce(MPI_IN_PLACE, microseconds_.data(), kTurns, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    std::ranges::nth_element(microseconds_, microseconds_.begin() + kTurns / 2);
    return microseconds_[kTurns / 2];
  }

 private:
  std::span<float> values_;
  Allreduce allreduce_;
  std::array<double, kTurns> microseconds_{};
};

/// Prints the case's row, and returns whether both sums were right.
bool run_case(hvd::Runtime& runtime, Case wanted) {
  std::vector<float> block;
  const std::span<float> values = place(wanted, block);
  Contestant ours(values, [&] { runtime.allreduce(values, {.op = hvd::Op::kSum}); });
  Contestant mpi(values, [&] {
    MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_FLOAT, MPI_SUM,
                  MPI_COMM_WORLD);
  });
  const bool is_right =
      ours.sums_right(runtime.rank(), runtime.size()) && mpi.sums_right(runtime.rank(), runtime.size());
  for (size_t turn = 0; turn < kTurns; ++turn) {
    ours.take_turn(turn);
    mpi.take_turn(turn);
  }
  const double our_time = ours.result();
  const double mpi_time = mpi.result();
  if (runtime.rank() == 0) {
    std::printf("%12ld  %6ld  %11.3f  %11.3f  %12.2f  %6s\n", wanted.size, wanted.offset, our_time, mpi_time,
                mpi_time / our_time, is_right ? "OK" : "WRONG");
  }
  return is_right;
}

int run_cases(std::span<const Case> cases) try {
  hvd::Runtime runtime;
  int ranks = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  if (ranks != runtime.size()) {
    std::fputs("bench_allreduce: MPI does not see the job's ranks. Start it with its own mpirun.\n", stderr);
    return 1;
  }
  if (runtime.rank() == 0) std::puts("#   size (B)  offset  hvdcpp (us)     MPI (us)  MPI / hvdcpp    sums");
  bool are_right = true;
  for (const Case each : cases) are_right &= run_case(runtime, each);
  return are_right ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "bench_allreduce: %s\n", error.what());
  return MPI_Abort(MPI_COMM_WORLD, 1);
}

}  // namespace

int main(int argc, char** argv) {
  std::vector<Case> cases;
  for (const char* text : std::span(argv, argc).subspan(1)) {
    const std::optional<Case> parsed = parse_case(text);
    if (!parsed) {
      std::fprintf(stderr,
                   "bench_allreduce: '%s' is not a size such as 4096 or 4096+16. Give multiples of 4 bytes, "
                   "up to 4 GiB.\n",
                   text);
      return 2;
    }
    cases.push_back(*parsed);
  }
  if (cases.empty()) cases = {{4}, {4 << 10}, {256 << 10}, {4 << 20}, {64 << 20}};
  int threading = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &threading);
  const int code = run_cases(cases);
  MPI_Finalize();
  return code;
}
