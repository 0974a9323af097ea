#include "ops/ccl/ccl_backend.h"

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <map>
#include <optional>
#include <random>

#include "ops/base/buffer.h"
#include "ops/base/home_thread.h"
#include "ops/ccl/loader.h"
#include "ops/cpu/kernels.h"
#include "ops/cpu/piece_stream.h"
#include "ops/mpi/blocks.h"

namespace hvd::ops::ccl {
namespace {

/// The most bytes that one call of oneCCL takes or gives.
constexpr size_t kSegment = size_t{4} << 20;

/// oneCCL's calls block, and cannot be cancelled. So they run on a thread of their own, while the caller
/// watches the other ranks. They touch only the two buffers here, which lets the caller give one up.
class Worker {
 public:
  /// Never destroyed, since a call that was given up may still run.
  static Worker& get() {
    static auto* const kWorker = new Worker;
    return *kWorker;
  }

  /// Throws if an earlier call was given up, because that one may still use the buffers.
  void check_usable() const {
    if (!is_usable_)
      fail(ErrorCode::kNotRunning, "an earlier failure has left oneCCL unusable. Start the job again.");
  }

  template <class... Parameters, class... Args>
  void call(const Waiter& waiter, const Call<Parameters...>& function, Args... args) {
    is_usable_ = false;
    std::future<void> done = thread_.post([this, &function, args...] { result_ = function.call(args...); });
    try {
      waiter.poll_until([&] { return done.wait_for(Duration()) == std::future_status::ready; });
    } catch (...) {
      on_exit(skip_earlier_exit_handlers, nullptr);
      throw;
    }
    try {
      done.get();
    } catch (const std::exception& error) {
      fail(ErrorCode::kSystem, function.name, " failed: ", error.what(), kAdvice);
    } catch (...) {
      fail(ErrorCode::kSystem, function.name, " failed", kAdvice);
    }
    if (result_ != kSuccess)
      fail(ErrorCode::kSystem, function.name, " failed: ", api.get_error_string.call(result_), kAdvice);
    is_usable_ = true;
  }

  const Api& api = load();
  const Buffer in{kSegment};
  const Buffer out{kSegment};
  /// Tells this process from all others, whatever its rank is in later runtimes.
  const uint64_t identity = random_number();
  /// By the identities of their members. They are kept for later sets and runtimes, because to destroy one
  /// waits for all its members, which may be gone.
  std::map<std::vector<uint64_t>, Comm> communicators;

 private:
  static constexpr const char* kAdvice = ". Set CCL_LOG_LEVEL=info to see more, or choose another backend.";

  /// oneCCL's destructors would free what the abandoned call still reads, and the crash hide the exit code.
  static void skip_earlier_exit_handlers(int status, void* /*unused*/) {
    std::fflush(nullptr);
    std::_Exit(status);
  }

  static uint64_t random_number() {
    std::random_device random;
    return std::uniform_int_distribution<uint64_t>()(random);
  }

  HomeThread thread_{"hvd-ccl"};
  Result result_ = kSuccess;
  bool is_usable_ = true;
};

/// A reduction in oneCCL's terms.
struct Arithmetic {
  Type type;
  Op op;
  size_t element_size;
};

/// Nothing if oneCCL's result would differ from what `Reduction` promises. It would round 16-bit floats at
/// every step, let an average of integers wrap, and lose a NaN in a minimum or a maximum.
std::optional<Arithmetic> arithmetic_of(const Reduction& reduction) {
  if (!can_reduce_in_stages(reduction) || is_bitwise(reduction.combine)) return std::nullopt;
  const Op op =
      std::array{Op::kSum, Op::kMin, Op::kMax, Op::kProduct}.at(static_cast<size_t>(reduction.combine));
  if (reduction.dtype == DType::kInt32) return Arithmetic{Type::kInt32, op, 4};
  if (reduction.dtype == DType::kInt64) return Arithmetic{Type::kInt64, op, 8};
  if (op != Op::kSum && (op != Op::kProduct || is_complex(reduction.dtype))) return std::nullopt;
  if (real_part(reduction.dtype) == DType::kFloat32) return Arithmetic{Type::kFloat32, op, 4};
  if (real_part(reduction.dtype) == DType::kFloat64) return Arithmetic{Type::kFloat64, op, 8};
  return std::nullopt;
}

/// Copies what oneCCL has combined, and divides and postscales it on the way.
void finish(Reduction reduction, const std::byte* combined, Bytes out) {
  if (reduction.divisor == 1 && reduction.postscale == 1.0)
    return cpu::copy(combined, out.data(), out.size());
  // The kernels want two sources, and the maximum of a value and itself is that value.
  reduction.combine = Combine::kMax;
  cpu::reduce(reduction, std::array{combined, combined}, 0, out.data(), out.size());
}

/// Which of several NaNs a sum keeps depends on the order of its terms, and that differs between the ranks.
template <class Float>
void unify_nans(std::byte* data, size_t size) {
  for (Float& value : std::span(reinterpret_cast<Float*>(data), size / sizeof(Float))) {
    value = std::isnan(value) ? std::numeric_limits<Float>::quiet_NaN() : value;
  }
}

/// oneCCL takes only parts of one size, so shorter ones are padded. That must not double the bytes.
template <class Parts>
bool are_worth_padding(const Parts& parts) {
  return longest(parts).size * parts.size() < 2 * mpi::total_size(parts);
}

class CclBackend final : public Backend {
 public:
  CclBackend(std::unique_ptr<Backend> fallback, int self, int size, const Waiter& waiter)
      : fallback_(std::move(fallback)), self_(self), size_(size), waiter_(waiter) {}

  void allreduce(std::span<const Piece> pieces, const Reduction& reduction) override {
    const std::optional<Arithmetic> math = arithmetic_of(reduction);
    if (!math) return fallback_->allreduce(pieces, reduction);
    const PieceStream stream(pieces);
    for_each_segment(stream.whole(), kSegment, [&](size_t /*index*/, Extent segment) {
      mpi::copy_to_block(stream, segment, reduction, staged_in());
      run(api().allreduce, staged_in(), staged_out(), segment.size / math->element_size, math->type,
          math->op);
      if (math->type == Type::kFloat32) unify_nans<float>(staged_out(), segment.size);
      if (math->type == Type::kFloat64) unify_nans<double>(staged_out(), segment.size);
      stream.for_each(segment, [&](Piece part, size_t at) {
        finish(reduction, staged_out() + at, {part.out, part.size});
      });
    });
  }

  void allreduce_int8(std::span<const Int8Piece> pieces, const Reduction& reduction) override {
    fallback_->allreduce_int8(pieces, reduction);
  }

  void reducescatter(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction) override {
    const std::optional<Arithmetic> math = arithmetic_of(reduction);
    if (!math || !are_worth_padding(in)) return fallback_->reducescatter(in, out, reduction);
    for_each_segment(longest(in), part_length(), [&](size_t index, Extent segment) {
      for (size_t member = 0; member < in.size(); ++member) {
        const ConstBytes part = chunk_of(in[member], index, part_length());
        std::byte* place = staged_in() + member * segment.size;
        cpu::scale(reduction.dtype, part.data(), place, part.size(), reduction.prescale);
        std::memset(place + part.size(), 0, segment.size - part.size());
      }
      run(api().reducescatter, staged_in(), staged_out(), segment.size / math->element_size, math->type,
          math->op);
      finish(reduction, staged_out(), chunk_of(out, index, part_length()));
    });
  }

  void allgather(ConstBytes in, std::span<const Bytes> out) override {
    if (!are_worth_padding(out)) return fallback_->allgather(in, out);
    for_each_segment(longest(out), part_length(), [&](size_t index, Extent segment) {
      const ConstBytes own = chunk_of(in, index, part_length());
      cpu::copy(own.data(), staged_in(), own.size());
      run(api().allgather, staged_in(), staged_out(), segment.size, Type::kUInt8);
      for (size_t member = 0; member < out.size(); ++member) {
        const Bytes part = chunk_of(out[member], index, part_length());
        cpu::copy(staged_out() + member * segment.size, part.data(), part.size());
      }
    });
  }

  /// oneCCL's takes only parts of one size, and no member knows the sizes of all parts.
  void alltoall(std::span<const ConstBytes> in, std::span<const Bytes> out) override {
    fallback_->alltoall(in, out);
  }
  void alltoall_uniform(std::span<const ConstBytes> in, std::span<const Bytes> out) override {
    fallback_->alltoall_uniform(in, out);
  }
  void gather(std::span<const ConstBytes> in, std::span<const Bytes> out, int root) override {
    fallback_->gather(in, out, root);
  }
  void scatter(std::span<const ConstBytes> in, std::span<const Bytes> out, int root) override {
    fallback_->scatter(in, out, root);
  }

  void broadcast(std::span<const Piece> pieces, int root) override {
    const PieceStream stream(pieces);
    for_each_segment(stream.whole(), kSegment, [&](size_t /*index*/, Extent segment) {
      if (self_ == root)
        stream.for_each(segment,
                        [&](Piece part, size_t at) { cpu::copy(part.in, staged_out() + at, part.size); });
      run(api().broadcast, staged_out(), staged_out(), segment.size, Type::kUInt8, root);
      stream.for_each(segment, [&](Piece part, size_t at) {
        if (self_ != root || part.in != part.out) cpu::copy(staged_out() + at, part.out, part.size);
      });
    });
  }

 private:
  const Api& api() const { return worker_.api; }
  std::byte* staged_in() const { return worker_.in.data(); }
  std::byte* staged_out() const { return worker_.out.data(); }
  /// How much of each member's part fits into a segment. It splits no element.
  size_t part_length() const { return kSegment / size_ / 16 * 16; }

  template <class Visit>
  void for_each_segment(Extent whole, size_t length, const Visit& visit) {
    worker_.check_usable();
    if (comm_ == nullptr && whole.size > 0) connect();
    for (size_t index = 0; index < whole.chunk_count(length); ++index)
      visit(index, whole.chunk(index, length));
  }

  template <class Function, class... Args>
  void run(const Function& function, Args... args) {
    worker_.call(waiter_, function, args..., comm_, Stream{});
  }

  /// All members come here in the same call, and either all have met before or none has.
  void connect() {
    std::vector<uint64_t> identities(size_);
    std::vector<Bytes> places;
    places.reserve(identities.size());
    for (uint64_t& identity : identities)
      places.emplace_back(std::as_writable_bytes(std::span(&identity, 1)));
    fallback_->allgather(std::as_bytes(std::span(&worker_.identity, 1)), places);
    Comm& comm = worker_.communicators[identities];
    if (comm == nullptr) {
      auto* id = reinterpret_cast<UniqueId*>(staged_out());
      *id = {};
      if (self_ == 0) worker_.call(waiter_, api().get_unique_id, id);
      fallback_->broadcast(std::array{Piece{staged_out(), staged_out(), sizeof(*id)}}, 0);
      worker_.call(waiter_, api().init, &comm, static_cast<size_t>(size_), *id, self_);
    }
    comm_ = comm;
  }

  Worker& worker_ = Worker::get();
  std::unique_ptr<Backend> fallback_;
  int self_;
  int size_;
  const Waiter& waiter_;
  Comm comm_ = nullptr;
};

}  // namespace

std::unique_ptr<Backend> make_backend(std::unique_ptr<Backend> fallback, int self, int size,
                                      const Waiter& waiter) {
  return std::make_unique<CclBackend>(std::move(fallback), self, size, waiter);
}

}  // namespace hvd::ops::ccl
