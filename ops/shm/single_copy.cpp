#include "ops/shm/single_copy.h"

#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <random>
#include <utility>

#include "ops/cpu/copy.h"

namespace hvd::ops::shm {
namespace {

/// Below this the system call costs more than it saves, and above it two cores that stage are quicker.
constexpr size_t kSmallestSingleCopy = size_t{16} << 10;
constexpr size_t kLargestSingleCopy = size_t{1} << 20;

enum class Answer : uint8_t { kRead, kDeclined, kRefused };

/// Where the sender's input is.
struct Source {
  const std::byte* data;
  const void* token_address;
  uint64_t token;
  pid_t process;
  Answer answer;
};
static_assert(sizeof(Source) <= sizeof(SlotHeader::inline_data));

Answer read_from(const Source& source, Bytes out) {
  if (cpu::is_string_copy_slow(source.data, out.data())) return Answer::kDeclined;  // The kernel uses it.
  uint64_t token = 0;
  const std::array<iovec, 2> local{{{out.data(), out.size()}, {&token, sizeof(token)}}};
  const std::array<iovec, 2> remote{{{const_cast<std::byte*>(source.data), out.size()},
                                     {const_cast<void*>(source.token_address), sizeof(token)}}};
  const ssize_t count = process_vm_readv(source.process, local.data(), 2, remote.data(), 2, 0);
  const bool is_whole = std::cmp_equal(count, out.size() + sizeof(token)) && token == source.token;
  return is_whole ? Answer::kRead : Answer::kRefused;
}

}  // namespace

SingleCopy::SingleCopy(Channel& channel)
    : channel_(channel), process_(getpid()), token_(uint64_t{std::random_device()()} << 32) {}

bool SingleCopy::suits(size_t size) const {
  return channel_.size() == 2 && !is_refused_ && size >= kSmallestSingleCopy && size <= kLargestSingleCopy;
}

bool SingleCopy::send(ConstBytes in) try {
  channel_.next_operation(sizeof(Source));
  new (channel_.acquire(0)) Source{in.data(), &token_, ++token_, process_, Answer::kDeclined};
  channel_.publish(0);
  const Answer answer = reinterpret_cast<const Source*>(channel_.acquire(0))->answer;
  is_refused_ = answer == Answer::kRefused;
  return answer == Answer::kRead;
} catch (...) {
  ++token_;
  throw;
}

bool SingleCopy::receive(Bytes out) {
  const size_t sender = 1 - channel_.self();
  channel_.next_operation(sizeof(Source));
  auto* source = reinterpret_cast<Source*>(channel_.await(sender, 0));
  const Answer answer = source->answer = read_from(*source, out);
  channel_.release(sender, 0);
  is_refused_ = answer == Answer::kRefused;
  return answer == Answer::kRead;
}

}  // namespace hvd::ops::shm
