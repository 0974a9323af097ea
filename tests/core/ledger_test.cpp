#include "core/ledger.h"

#include <gtest/gtest.h>

#include "tests/support/errors.h"
#include "tests/support/requests.h"

namespace hvd::test {
namespace {

using namespace core;

Handle admit(Ledger& ledger, const Request& request) {
  auto operation = std::make_shared<Operation>();
  operation->key = key_of(request);
  ledger.admit(operation);
  return operation;
}

void decide(Ledger& ledger, const Request& request, int value = 0) {
  ledger.apply({.key = key_of(request), .value = value});
}

TEST(Ledger, ANameIsInUseUntilItsOperationIsBothDoneAndReleased) {
  Ledger ledger(0, 2);
  const auto is_in_use = [&] {
    return fails(ErrorCode::kInvalidArgument, "'a' has the same name",
                 [&] { admit(ledger, allreduce("a")); });
  };
  const Handle first = admit(ledger, allreduce("a"));
  ledger.complete(*first);
  EXPECT_TRUE(is_in_use());
  ledger.release(*first);

  const Handle second = admit(ledger, allreduce("a"));
  ledger.release(*first);
  ledger.release(*second);
  EXPECT_TRUE(is_in_use());
  EXPECT_EQ(ledger.open_count(), 1U);
  ledger.complete(*second);
  EXPECT_FALSE(is_in_use());
}

TEST(Ledger, NumbersUnnamedOperationsBySetAndScopeAndAgainAfterAJoin) {
  Ledger ledger(1, 2);
  std::vector<uint64_t> serials;
  const auto run = [&](const Request& request) {
    const Handle operation = admit(ledger, request);
    serials.push_back(operation->key.serial);
    ledger.complete(*operation);
  };
  run(allreduce(""));
  run(allreduce("named"));
  run({.kind = Kind::kBarrier});
  run(allreduce("", 1));
  run({.kind = Kind::kBroadcast});
  decide(ledger, {.kind = Kind::kJoin});
  run(allreduce(""));
  EXPECT_EQ(serials, std::vector<uint64_t>({0, 0, 0, 0, 1, 0}));
  EXPECT_EQ(ledger.join_count(), 1U);
}

TEST(Ledger, HandsOutEachAnnouncementOnce) {
  Ledger ledger(1, 2);
  admit(ledger, allreduce("a"));
  std::vector<Announcement> announcements;
  ledger.take_queued(announcements);
  EXPECT_EQ(announcements.at(0).ranks.to_string(), "rank 1");
  ledger.take_queued(announcements);
  EXPECT_TRUE(announcements.empty());
}

TEST(Ledger, FailsOnlyWhatADepartureOrARemovalMakesImpossible) {
  Ledger ledger(0, 3);
  decide(ledger, {.kind = Kind::kAddSet, .members = {0, 1}}, 1);
  const Handle on_all = admit(ledger, allreduce("a"));
  const Handle on_pair = admit(ledger, allreduce("a", 1));
  decide(ledger, {.kind = Kind::kLeave}, 2);
  ASSERT_TRUE(is_error(on_all->error, ErrorCode::kPeerLost, "rank 2 has left"));
  EXPECT_EQ(on_all->error->peer(), 2);
  EXPECT_FALSE(on_pair->is_done());
  decide(ledger, {.kind = Kind::kRemoveSet, .target = 1});
  EXPECT_TRUE(is_error(on_pair->error, ErrorCode::kInvalidArgument, "process set 1 has been removed"));
}

TEST(Ledger, RefusesASetThatThisRankIsNotIn) {
  Ledger ledger(0, 3);
  decide(ledger, {.kind = Kind::kAddSet, .members = {1, 2}}, 1);
  EXPECT_TRUE(fails(ErrorCode::kInvalidArgument, "rank 0 is not a member",
                    [&] { ledger.members_for_submission(1); }));
}

TEST(Ledger, ClosingFailsEverythingWithTheFirstReason) {
  Ledger ledger(0, 2);
  const Handle operation = admit(ledger, allreduce("a"));
  ledger.close(Error(ErrorCode::kSystem, "first"));
  ledger.close(Error(ErrorCode::kNotRunning, "second"));
  EXPECT_TRUE(is_error(operation->error, ErrorCode::kSystem, "allreduce 'a': first"));
  EXPECT_TRUE(fails(ErrorCode::kSystem, "first", [&] { ledger.members_for_submission(kGlobalSet); }));
}

}  // namespace
}  // namespace hvd::test
