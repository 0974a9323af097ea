#include "core/engine/pending_operations.h"

#include <gtest/gtest.h>

#include "tests/support/errors.h"
#include "tests/support/requests.h"

namespace hvd::test {
namespace {

using namespace core;
using namespace std::chrono_literals;

Handle admit(PendingOperations& pending, const Request& request) {
  return pending.admit(request.set, [&](const ProcessSet&) { return operation_for(request); });
}

void complete(PendingOperations& pending, const Handle& operation) {
  pending.finish({.key = operation->key}, {&operation, 1});
}

void decide(PendingOperations& pending, const Request& request, int value = 0) {
  pending.finish({.key = key_of(request), .value = value}, {});
}

TEST(PendingOperations, ANameIsInUseUntilItsOperationIsBothDoneAndReleased) {
  PendingOperations pending(0, 2);
  const auto is_in_use = [&] {
    return fails(ErrorCode::kInvalidArgument, "'a' has the same name",
                 [&] { admit(pending, allreduce("a")); });
  };
  const Handle first = admit(pending, allreduce("a"));
  complete(pending, first);
  EXPECT_TRUE(is_in_use());
  pending.release(*first);

  const Handle second = admit(pending, allreduce("a"));
  pending.release(*first);
  pending.release(*second);
  EXPECT_TRUE(is_in_use());
  EXPECT_EQ(pending.open_count(), 1U);
  complete(pending, second);
  EXPECT_FALSE(is_in_use());
}

TEST(PendingOperations, NumbersUnnamedOperationsBySetAndScopeAndAgainAfterAJoin) {
  PendingOperations pending(1, 2);
  decide(pending, {.kind = Kind::kAddSet, .members = {1}}, 1);
  std::vector<uint64_t> serials;
  const auto run = [&](const Request& request) {
    const Handle operation = admit(pending, request);
    serials.push_back(operation->key.serial);
    complete(pending, operation);
  };
  run(allreduce(""));
  run(allreduce("named"));
  run({.kind = Kind::kBarrier});
  run(allreduce("", 1));
  run({.kind = Kind::kBroadcast});
  decide(pending, {.kind = Kind::kJoin});
  run(allreduce(""));
  EXPECT_EQ(serials, std::vector<uint64_t>({0, 0, 0, 0, 1, 0}));
  EXPECT_EQ(pending.join_count(), 1U);
}

TEST(PendingOperations, HandsOutEachAnnouncementOnce) {
  PendingOperations pending(1, 2);
  admit(pending, allreduce("a"));
  std::vector<Announcement> announcements;
  pending.take_announcements(announcements);
  EXPECT_EQ(announcements.at(0).ranks.to_string(), "rank 1");
  pending.take_announcements(announcements);
  EXPECT_TRUE(announcements.empty());
}

TEST(PendingOperations, FailsOnlyWhatADepartureOrARemovalMakesImpossible) {
  PendingOperations pending(0, 3);
  decide(pending, {.kind = Kind::kAddSet, .members = {0, 1}}, 1);
  const Handle on_all = admit(pending, allreduce("a"));
  const Handle on_pair = admit(pending, allreduce("a", 1));
  decide(pending, {.kind = Kind::kLeave}, 2);
  ASSERT_TRUE(is_error(on_all->error, ErrorCode::kPeerLost, "rank 2 has left"));
  EXPECT_EQ(on_all->error->peer(), 2);
  const std::string_view text = on_all->error->what();
  EXPECT_TRUE(text.starts_with("hvdcpp has shut down: allreduce 'a': rank 2 has left")) << text;
  EXPECT_TRUE(is_error(on_all->error, ErrorCode::kPeerLost, "Horovod has been shut down"));
  EXPECT_FALSE(on_pair->is_done());
  decide(pending, {.kind = Kind::kRemoveSet, .target = 1});
  EXPECT_TRUE(is_error(on_pair->error, ErrorCode::kInvalidArgument, "process set 1 has been removed"));
}

TEST(PendingOperations, LeavingAGroupFailsItsPendingCallsAlone) {
  PendingOperations pending(0, 2);
  for (const int set : {1, 2}) decide(pending, new_group({0, 1}), set);
  const Handle removed = admit(pending, allreduce("", 1));
  const Handle kept = admit(pending, allreduce("", 2));
  decide(pending, {.kind = Kind::kLeaveGroup, .set = 1});
  EXPECT_TRUE(is_error(removed->error, ErrorCode::kInvalidArgument, "this rank has destroyed the group"));
  EXPECT_FALSE(kept->is_done());
  EXPECT_EQ(admit(pending, allreduce("", 2))->key.serial, 1U);
}

TEST(PendingOperations, AdvisesJoinOnlyWhereItWouldHelp) {
  PendingOperations pending(0, 2);
  const Handle sum = admit(pending, allreduce("a"));
  const Handle receive = admit(pending, message(Kind::kReceive, 1));
  decide(pending, {.kind = Kind::kLeave}, 1);
  EXPECT_TRUE(is_error(sum->error, ErrorCode::kPeerLost, "call join()"));
  EXPECT_TRUE(is_error(receive->error, ErrorCode::kPeerLost, "without making its part of this call"));
}

TEST(PendingOperations, AnOlderOperationDoesNotHideOneThatIsPastItsLimit) {
  PendingOperations pending(0, 2);
  admit(pending, allreduce("patient"))->time_limit = 1h;
  pending.age(10s, /*has_progressed=*/false);
  admit(pending, allreduce("urgent"))->time_limit = 3s;
  EXPECT_EQ(pending.age(2s, /*has_progressed=*/false).value().key.request->name, "patient");
  EXPECT_EQ(pending.age(2s, /*has_progressed=*/false).value().key.request->name, "urgent");
}

TEST(PendingOperations, WarnsOfTimeoutsEarlyAndOnceForManyOperations) {
  PendingOperations pending(0, 2);
  for (int i = 0; i < 3; ++i) admit(pending, allreduce(""))->time_limit = 1h;
  std::vector<Announcement> announcements;
  pending.take_announcements(announcements);
  for (int tick = 0; tick < 20; ++tick) pending.age(50ms, /*has_progressed=*/false);
  pending.take_announcements(announcements);
  ASSERT_EQ(announcements.size(), 1U);
  EXPECT_EQ(announcements[0].key.request->kind, Kind::kTimeout);
}

TEST(PendingOperations, RefusesASetThatThisRankIsNotIn) {
  PendingOperations pending(0, 3);
  decide(pending, {.kind = Kind::kAddSet, .members = {1, 2}}, 1);
  EXPECT_TRUE(fails(ErrorCode::kInvalidArgument, "rank 0 is not a member", [&] { pending.members(1); }));
}

TEST(PendingOperations, ClosingFailsEverythingWithTheFirstReason) {
  PendingOperations pending(0, 2);
  const Handle operation = admit(pending, allreduce("a"));
  pending.close(Error(ErrorCode::kSystem, "first"));
  pending.close(Error(ErrorCode::kNotRunning, "second"));
  EXPECT_TRUE(is_error(operation->error, ErrorCode::kSystem, "allreduce 'a': first"));
  EXPECT_TRUE(fails(ErrorCode::kSystem, "first", [&] { pending.members(kGlobalSet); }));
}

}  // namespace
}  // namespace hvd::test
