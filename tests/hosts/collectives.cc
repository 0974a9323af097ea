// A rank that runs each collective, checks its result, and tells how many bytes came from each other host.
//
//     collectives FOLDER
//
// It writes a file named after its rank, with the line `NAME HOST PEER:BYTES...` for each operation, in which
// a host is the last number of its address. The counts are the kernel's, for this process's TCP sockets. It
// exits with 1 if a result is wrong.

#include <hvdcpp/hvdcpp.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <stdexcept>
#include <string>

namespace {

using Floats = std::vector<float>;

/// A little more than 1 MiB of floats, which divide among no number of ranks.
constexpr size_t kCount = 262'147;

int own_host() {
  std::array<char, 64> name{};
  gethostname(name.data(), name.size() - 1);
  return std::stoi(name.data() + std::strlen("host"));
}

std::map<int, int64_t> bytes_received() {
  std::map<int, int64_t> by_host;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int socket = std::stoi(entry.path().filename());
    sockaddr_in peer{};
    tcp_info info{};
    socklen_t peer_size = sizeof(peer);
    socklen_t info_size = sizeof(info);
    if (getpeername(socket, reinterpret_cast<sockaddr*>(&peer), &peer_size) != 0 ||
        peer.sin_family != AF_INET)
      continue;
    const uint32_t address = ntohl(peer.sin_addr.s_addr);
    if (address >> 24 == 10 && getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &info_size) == 0)
      by_host[static_cast<int>(address & 0xff)] += static_cast<int64_t>(info.tcpi_bytes_received);
  }
  by_host.erase(own_host());
  return by_host;
}

template <class T = float, class Value>
std::vector<T> tabulate(size_t count, const Value& value) {
  std::vector<T> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = static_cast<T>(value(i));
  return values;
}

Floats terms(size_t rank, size_t count = kCount) {
  return tabulate(count, [&](size_t i) { return i % 251 + rank; });
}

/// Of all ranks' `terms`.
Floats sums(size_t ranks, size_t count = kCount) {
  return tabulate(count, [&](size_t i) { return i % 251 * ranks + ranks * (ranks - 1) / 2; });
}

uint16_t bfloat16(size_t number) { return std::bit_cast<uint32_t>(static_cast<float>(number)) >> 16; }

class Rank {
 public:
  void run_reductions() {
    check("allreduce", [&] { return reduced(terms(rank_), {.op = hvd::Op::kSum}) == sums(size_); });
    check("small_allreduce", [&] {
      return runtime_.allreduce(2.0 * static_cast<double>(rank_)) == static_cast<double>(size_ - 1);
    });
    check("maximum", [&] { return reduced(terms(rank_), {.op = hvd::Op::kMax}) == terms(size_ - 1); });
    check("zeros", [&] { return reduced(Floats(kCount), {}) == Floats(kCount); });
    check("bfloat16", [&] { return sums_bfloat16(2 * kCount); });
    check("small_bfloat16", [&] { return sums_bfloat16(1); });
    check("narrow_average",
          [&] { return reduced(std::vector<int8_t>(1000, 127), {}) == std::vector<int8_t>(1000, 127); });
    check("reduce", [&] {
      Floats values = terms(rank_);
      runtime_.reduce(values, kRoot, {.op = hvd::Op::kSum});
      return values == (rank_ == kRoot ? sums(size_) : terms(rank_));
    });
    check("reducescatter", [&] {
      const Floats values = terms(rank_, size_ * share_);
      const Floats all = sums(size_, size_ * share_);
      return std::ranges::equal(runtime_.reducescatter(values, {.op = hvd::Op::kSum}).to_vector<float>(),
                                std::span(all).subspan(rank_ * share_, share_));
    });
    // Adasum adds tensors that are at right angles to each other.
    check("adasum", [&] {
      return reduced(tabulate(kCount, [&](size_t i) { return i % size_ == rank_; }),
                     {.op = hvd::Op::kAdasum}) == Floats(kCount, 1);
    });
  }

  void run_copies() {
    const auto rows_of = [&](size_t rank) { return share_ + rank % 3; };
    Floats all;
    std::vector<int64_t> splits;
    for (size_t rank = 0; rank < size_; ++rank) {
      std::ranges::copy(terms(rank, rows_of(rank)), std::back_inserter(all));
      splits.push_back(static_cast<int64_t>(rows_of(rank)));
    }
    const Floats own = terms(rank_, rows_of(rank_));
    check("broadcast", [&] {
      Floats values = terms(rank_);
      runtime_.broadcast(values, kRoot);
      return values == terms(kRoot);
    });
    check("allgather", [&] { return runtime_.allgather(own).to_vector<float>() == all; });
    check("gather", [&] {
      return runtime_.gather(own, kRoot).to_vector<float>() == (rank_ == kRoot ? all : Floats());
    });
    check("scatter", [&] {
      return runtime_.scatter(all, kRoot, rank_ == kRoot ? splits : std::vector<int64_t>())
                 .to_vector<float>() == own;
    });
    // Each rank has rows only for itself, so nothing but the counts travels.
    check("alltoall_counts", [&] {
      std::vector<int64_t> only_own(size_);
      only_own[rank_] = std::ssize(own);
      return runtime_.alltoall(own, only_own).splits == only_own;
    });
  }

  /// These use several operations, so their traffic says little.
  void run_the_rest() {
    check("same_bits", [&] {
      Floats values =
          tabulate(kCount, [&](size_t i) { return std::sin(static_cast<double>(i * size_ + rank_)); });
      values[0] = -0.0F;
      values[1] = std::bit_cast<float>(static_cast<uint32_t>(0x7fc00001 + rank_));  // A NaN of its own.
      const Floats result = reduced(values, {});
      Floats of_first = reduced(values, {});
      runtime_.broadcast(of_first, 0);
      return std::signbit(result[0]) && std::isnan(result[1]) &&
             std::ranges::equal(std::as_bytes(std::span(result)), std::as_bytes(std::span(of_first)));
    });
    check("process_set", [&] {
      const hvd::ProcessSet set =
          runtime_.add_process_set(tabulate<int>(size_ - 5, [](size_t i) { return i; }));
      const bool is_right =
          rank_ >= size_ - 5 ||
          reduced(terms(rank_), {.op = hvd::Op::kSum, .process_set = set}) == sums(size_ - 5);
      runtime_.remove_process_set(set);
      return is_right;
    });
    check("group", [&] {
      if (rank_ < 3) return true;
      const hvd::ProcessSet group =
          runtime_.add_group("backward", tabulate<int>(size_ - 3, [&](size_t i) { return size_ - 1 - i; }));
      const std::vector<int> order =
          runtime_.gather(static_cast<int>(rank_), kRoot, {.process_set = group}).to_vector<int>();
      return runtime_.allreduce(size_t{1}, {.op = hvd::Op::kSum, .process_set = group}) == size_ - 3 &&
             (rank_ != kRoot || (order.size() == size_ - 3 && std::ranges::is_sorted(order, std::greater())));
    });
  }

  /// The first line has the traffic of the start, and the second that of negotiation alone.
  void report_start() {
    check("start", [] { return true; });
    check("barrier", [] { return true; });
  }

  void write_report(const std::filesystem::path& folder) const {
    std::ofstream(folder / std::to_string(rank_)) << report_;
  }

 private:
  static constexpr int kRoot = 5;

  template <class T>
  std::vector<T> reduced(std::vector<T> values, const hvd::ReduceOptions& options) {
    runtime_.allreduce(values, options);
    return values;
  }

  bool sums_bfloat16(size_t count) {
    auto values = tabulate<uint16_t>(count, [&](size_t i) { return bfloat16(i % 3 + rank_ % 2); });
    runtime_.allreduce(hvd::TensorView(values.data(), hvd::DType::kBFloat16, {std::ssize(values)}),
                       {.op = hvd::Op::kSum});
    return values == tabulate<uint16_t>(count, [&](size_t i) { return bfloat16(i % 3 * size_ + size_ / 2); });
  }

  /// No data of the next operation can come before this rank has asked for it, so the counts are this one's.
  void check(const std::string& name, const std::function<bool()>& operation) {
    if (!operation()) throw std::runtime_error(name + " is wrong on rank " + std::to_string(rank_));
    runtime_.barrier();
    report_ += name + " " + std::to_string(own_host());
    for (const auto& [host, bytes] : bytes_received()) {
      const int64_t more = bytes - std::exchange(received_[host], bytes);
      if (more > 0) report_ += " " + std::to_string(host) + ":" + std::to_string(more);
    }
    report_ += "\n";
  }

  hvd::Runtime runtime_;
  size_t rank_ = runtime_.rank();
  size_t size_ = runtime_.size();
  size_t share_ = kCount / size_;
  std::map<int, int64_t> received_;
  std::string report_;
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: collectives FOLDER");
  Rank rank;
  rank.report_start();
  rank.run_reductions();
  rank.run_copies();
  rank.run_the_rest();
  rank.write_report(argv[1]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
