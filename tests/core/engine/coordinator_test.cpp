#include "core/engine/coordinator.h"

#include <gtest/gtest.h>

#include "tests/support/errors.h"
#include "tests/support/ranks.h"
#include "tests/support/requests.h"

namespace hvd::test {
namespace {

using namespace core;

/// A backend whose peer has stopped in the middle of an all-reduce.
class StuckBackend final : public ops::Backend {
 public:
  StuckBackend(ops::Waiter& waiter, std::atomic<bool>& entered) : waiter_(waiter), entered_(entered) {}

  void allreduce(std::span<const ops::Piece> /*pieces*/, const ops::Reduction& /*reduction*/) override {
    entered_ = true;
    waiter_.until([] { return false; });
  }
  void reducescatter(std::span<const ops::ConstBytes> /*in*/, ops::Bytes /*out*/,
                     const ops::Reduction& /*reduction*/) override {}
  void allgather(ops::ConstBytes /*in*/, std::span<const ops::Bytes> /*out*/) override {}
  void alltoall(std::span<const ops::ConstBytes> /*in*/, std::span<const ops::Bytes> /*out*/) override {}
  void broadcast(std::span<const ops::Piece> /*pieces*/, int /*root*/) override {}

 private:
  ops::Waiter& waiter_;
  std::atomic<bool>& entered_;
};

/// Rank 0 of two. Its peer agrees to everything but barriers.
struct ScriptedTransport final : Transport {
  Placement placement() const override { return {.size = 2}; }
  ops::Waiter& waiter() override { return own_waiter; }

  void announce(std::span<const Announcement> announcements) override {
    for (const Announcement& announcement : announcements) {
      if (announcement.key.request->kind != Kind::kBarrier) decided.push_back({announcement.key});
      // News of a set that this rank is not in, from the moment that a caller drives.
      if (floods && std::this_thread::get_id() == caller)
        flood_until = Clock::now() + std::chrono::seconds(30);
    }
  }

  bool receive(Batch& batch) override {
    has_note = false;
    batch = std::exchange(decided, {});
    if (!batch.empty() && sends_late_note.exchange(false)) {
      has_note = true;
      doorbell.ring();
    }
    if (is_flooding()) batch.push_back({key_of(allreduce("foreign", 99))});
    return !batch.empty();
  }

  bool is_flooding() const { return Clock::now() < flood_until.load(); }
  bool has_news() override { return !decided.empty() || has_note || is_flooding(); }
  Duration sleep_limit(bool /*is_waiting*/) const override { return Duration::max(); }
  bool takes_compute_time() const override { return true; }
  std::unique_ptr<ops::Backend> make_backend(int /*set*/, const RankSet& /*members*/) override {
    return std::make_unique<StuckBackend>(own_waiter, in_transfer);
  }
  void check_peers() override {
    if (peer_is_dead) throw Error(ErrorCode::kPeerLost, "rank 1 has died", 1);
  }
  void close(std::optional<int> culprit) override { abandoned = culprit == 0; }

  ops::Doorbell doorbell;
  ops::Waiter own_waiter{doorbell, /*crowded=*/false};
  Batch decided;
  std::thread::id caller = std::this_thread::get_id();
  std::atomic<Clock::time_point> flood_until{};
  std::atomic<bool> floods = false;
  /// A note arrives together with the next decision, just after the driver has looked for notes.
  std::atomic<bool> sends_late_note = false;
  std::atomic<bool> has_note = false;
  std::atomic<bool> peer_is_dead = false;
  std::atomic<bool> in_transfer = false;
  std::atomic<bool> abandoned = false;
};

struct Coordination : testing::Test {
  // Lets the background thread fall asleep, so that the test's own thread drives.
  Coordination() { std::this_thread::sleep_for(std::chrono::milliseconds(100)); }

  Floats values{1};
  ScriptedTransport* transport = new ScriptedTransport();
  Coordinator coordinator{std::unique_ptr<Transport>(transport), {.fusion_threshold = 0}};
};

TEST_F(Coordination, AnInterruptIsHeardWhileOtherSetsNewsNeverEnds) {
  transport->floods = true;
  const Handle barrier = coordinator.submit({.kind = Kind::kBarrier});
  EXPECT_THROW(coordinator.wait(*barrier, interrupt), Interrupted);
  EXPECT_TRUE(transport->is_flooding()) << "it was heard only when the news had ended";
  transport->floods = false;
  transport->flood_until = Clock::time_point();
}

TEST_F(Coordination, ADeathFailsWhatAnInterruptedWaitLeftPending) {
  const Handle barrier = coordinator.submit({.kind = Kind::kBarrier});
  EXPECT_THROW(coordinator.wait(*barrier, interrupt), Interrupted);
  transport->peer_is_dead = true;
  ASSERT_TRUE(eventually([&] { return barrier->is_done(); }));
  EXPECT_TRUE(is_error(barrier->error, ErrorCode::kPeerLost, "rank 1 has died"));
}

TEST_F(Coordination, AnInterruptInAStuckTransferEndsTheRuntime) {
  const Handle operation = coordinator.submit(sum_of(values), Schedule::kOnWait);
  EXPECT_THROW(coordinator.wait(*operation, interrupt), Interrupted);
  EXPECT_TRUE(is_error(operation->error, ErrorCode::kNotRunning, "interrupted halfway"));
  EXPECT_TRUE(transport->abandoned);
}

TEST_F(Coordination, ShutdownGivesUpAStuckTransfer) {
  const Handle operation = coordinator.submit(sum_of(values), Schedule::kNow);
  ASSERT_TRUE(eventually([&] { return transport->in_transfer.load(); }));
  coordinator.shutdown();
  EXPECT_TRUE(is_error(operation->error, ErrorCode::kNotRunning, "another did not respond"));
  EXPECT_TRUE(transport->abandoned);
}

TEST_F(Coordination, WorkHeldBackForASpareCoreStartsOnceTheProcessIdles) {
  coordinator.submit(sum_of(values), Schedule::kOnSpareCore);
  EXPECT_TRUE(eventually([&] {
    std::this_thread::sleep_for(kCheckInterval);
    return transport->in_transfer.load();
  }));
  transport->peer_is_dead = true;  // Ends the transfer sooner than the shutdown would.
}

TEST_F(Coordination, ADeathEndsATransfer) {
  const Handle operation = coordinator.submit(sum_of(values), Schedule::kNow);
  ASSERT_TRUE(eventually([&] { return transport->in_transfer.load(); }));
  transport->peer_is_dead = true;
  coordinator.wait(*operation, {});
  EXPECT_TRUE(is_error(operation->error, ErrorCode::kPeerLost, "rank 1 has died"));
}

TEST_F(Coordination, ANoteThatArrivesAsTheLastCallEndsIsStillRead) {
  transport->sends_late_note = true;
  const Handle agreement = coordinator.submit({.kind = Kind::kAgreement});
  coordinator.wait(*agreement, {});
  EXPECT_TRUE(eventually([&] { return !transport->has_note; }));
}

// Python submits while it holds the GIL, so a callback that needs the GIL must hold no lock of the runtime.
TEST(CoordinatorCallbacks, MayWaitForAThreadThatIsSubmitting) {
  std::atomic<bool> in_callback = false;
  std::atomic<bool> has_submitted = false;
  Options options;
  options.application.is_helper_thread = [&] {
    in_callback = true;
    EXPECT_TRUE(eventually([&] { return has_submitted.load(); }));
    return true;
  };
  Coordinator coordinator(std::make_unique<ScriptedTransport>(), options);
  const std::jthread helper([&] { coordinator.submit({.kind = Kind::kBarrier}); });
  ASSERT_TRUE(eventually([&] { return in_callback.load(); }));
  coordinator.submit({.kind = Kind::kBarrier});
  has_submitted = true;
}

}  // namespace
}  // namespace hvd::test
