#include <gmock/gmock.h>

#include "core/transport/transport.h"
#include "tests/support/ranks.h"
#include "tests/support/requests.h"

namespace hvd::test {
namespace {

using namespace core;

/// The transports of three ranks, all used by the test's thread. One that it leaves alone is a stopped rank.
struct OneHost : testing::Test {
  OneHost() {
    const std::string job = unique_job();
    on_threads(3, [&](int rank) { ranks[rank] = connect(launch_of(job, rank, 3), {}, {}); });
    for (const int rank : {0, 1, 2}) {
      ranks[rank]->set_listener([this, rank](const Note& note) { heard[rank].push_back(note.text); });
    }
  }

  void announce(int rank, const Request& request) {
    ranks[rank]->announce(std::array{Announcement{key_of(request), {rank}, rank}});
  }

  /// Whether the rank got a decision.
  bool receive(int rank) {
    Batch batch;
    return ranks[rank]->receive(batch);
  }

  std::array<std::unique_ptr<Transport>, 3> ranks;
  std::array<std::vector<std::string>, 3> heard;
};

TEST_F(OneHost, NotesPassAnnouncementsThatAStoppedRankHoldsUp) {
  for (int i = 0; i < 64; ++i) {
    announce(0, allreduce(cat(i, std::string(16'000, 'n'))));
    for (const int rank : {0, 1}) receive(rank);
  }
  ranks[0]->send({.from = 0, .text = "where are you?"});
  receive(1);
  ranks[1]->send({.from = 1, .to = 0, .text = "here"});
  receive(0);
  EXPECT_THAT(heard[1], testing::ElementsAre("where are you?"));
  EXPECT_THAT(heard[0], testing::ElementsAre("here"));
}

TEST_F(OneHost, NotesForAStoppedRankHoldUpNeitherNotesNorAnnouncements) {
  ranks[0]->send({.from = 0, .to = 2, .text = std::string(1 << 20, 'x')});
  ranks[0]->send({.from = 0, .to = 1, .text = "where are you?"});
  for (const int rank : {2, 1, 0}) announce(rank, allreduce("loss"));
  EXPECT_TRUE(receive(1));
  EXPECT_THAT(heard[1], testing::ElementsAre("where are you?"));
}

TEST_F(OneHost, ALongNoteArrivesWholeAndBeforeItsSendersDeparture) {
  std::string text;
  for (int i = 0; text.size() < (1 << 20); ++i) text += cat(i, " ");
  ranks[1]->send({.from = 1, .to = 0, .text = text});
  ranks[1]->send({.from = 1, .to = 0, .text = ""});
  announce(1, {.kind = Kind::kLeave});
  ASSERT_TRUE(eventually([&] {
    for (const int rank : {1, 2}) receive(rank);
    return receive(0);
  }));
  EXPECT_TRUE(heard[0] == std::vector<std::string>({text, ""}));
}

TEST_F(OneHost, NotesForARankThatHasLeftHoldUpNothing) {
  ranks[0]->send({.from = 0, .to = 2, .text = std::string(1 << 20, 'x')});
  announce(0, {.kind = Kind::kLeave});
  ranks[2]->close(std::nullopt);
  EXPECT_TRUE(eventually([&] {
    receive(1);
    return receive(0);
  }));
}

}  // namespace
}  // namespace hvd::test
