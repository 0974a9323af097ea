#include "ops/shm/single_copy.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <latch>

#include "ops/shm/shm_backend.h"
#include "tests/support/ranks.h"

namespace hvd::test {
namespace {

constexpr size_t kSingleCopySize = size_t{64} << 10;

/// Does to the calling thread what a container's filter does.
void forbid_cross_memory_attach() {
  std::array<sock_filter, 4> rules{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{rules.size(), rules.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

/// At the start of a page, where no processor declines the copy.
struct alignas(4096) Pages : std::array<std::byte, kSingleCopySize> {
  explicit Pages(int value) : array() { fill(static_cast<std::byte>(value)); }
};

TEST(SingleCopy, WorksUntilTheSystemRefusesItToTheReceiver) {
  on_hosts(2, [](ops::shm::LocalPeers& host, int rank) {
    ops::shm::Channel channel(host, {0, 1}, 0);
    ops::shm::SingleCopy single_copy(channel);
    Pages data(rank + 1);
    EXPECT_TRUE(rank == 0 ? single_copy.send(data) : single_copy.receive(data));
    EXPECT_TRUE(data == Pages(1));
    EXPECT_TRUE(single_copy.suits(data.size()));
    if (rank == 1) forbid_cross_memory_attach();
    EXPECT_FALSE(rank == 0 ? single_copy.send(data) : single_copy.receive(data));
    EXPECT_FALSE(single_copy.suits(data.size()));
  });
}

TEST(SingleCopy, ARefusedBroadcastIsStaged) {
  on_hosts(2, [](ops::shm::LocalPeers& host, int rank) {
    forbid_cross_memory_attach();
    ops::shm::ShmBackend backend(host, {0, 1}, 0);
    for (const int root : {1, 0}) {
      Pages data(rank + 1);
      backend.broadcast(std::array{ops::Piece{data.data(), data.data(), data.size()}}, root);
      EXPECT_TRUE(data == Pages(root + 1));
    }
  });
}

TEST(SingleCopy, WhatASenderHasGivenUpIsNotTaken) {
  std::latch has_given_up(1);
  std::latch has_read(1);
  on_hosts(2, [&](ops::shm::LocalPeers& host, int rank) {
    ops::shm::Channel channel(host, {0, 1}, 0);
    ops::shm::SingleCopy single_copy(channel);
    Pages data(rank);
    if (rank == 0) {
      host.waiter().set_check(interrupt);
      EXPECT_THROW(single_copy.send(data), Interrupted);
      has_given_up.count_down();
      has_read.wait();
    } else {
      has_given_up.wait();
      EXPECT_FALSE(single_copy.receive(data));
      has_read.count_down();
    }
  });
}

}  // namespace
}  // namespace hvd::test
