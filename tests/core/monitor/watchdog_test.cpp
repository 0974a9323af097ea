#include "core/monitor/watchdog.h"

#include <deque>

#include "tests/support/errors.h"
#include "tests/support/requests.h"

namespace hvd::test {
namespace {

using namespace core;
using namespace std::chrono_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

/// Watchdogs on a clock of their own. All ranks but `late` wait for one request.
class WatchedJob {
 public:
  WatchedJob(int size, RankSet late, Options options = {})
      : all_(RankSet::range(0, size)), late_(std::move(late)) {
    options.log = [this](LogLevel, const std::string& text) { warnings.push_back(text); };
    options.application.stacks = [] { return "train.py:5\n"; };
    for (int rank = 0; rank < size; ++rank) {
      const auto post = [this, rank](int to, std::string text) {
        notes_.push_back({.from = rank, .to = to, .text = std::move(text)});
      };
      const auto status = [this, rank](const Key&) { return RequestStatus{!late_.contains(rank)}; };
      const auto hidden_among = [this](const RankSet& silent) { return silent.within(behind_another); };
      dogs_.emplace_back(rank, options,
                         Watchdog::Callbacks{post, status, [this] { return all_; }, hidden_among});
    }
  }

  void run(Duration time, Duration tick = 50ms) {
    for (const auto end = now_ + time; now_ < end && errors.empty(); deliver()) {
      now_ += tick;
      all_.without(late_).without(silent).for_each([&](int rank) {
        const Duration waited = waited_[rank] += dogs_[rank].advance(now_);
        if (auto error = dogs_[rank].review(Overdue{key_, waited, all_, time_limit}))
          errors.emplace(rank, *error);
      });
    }
  }

  Duration time_limit{};
  RankSet silent;
  RankSet behind_another;
  std::vector<std::string> warnings;
  std::map<int, Error> errors;
  int deliveries = 0;

 private:
  void deliver() {
    for (; !notes_.empty(); notes_.pop_front()) {
      all_.without(silent).for_each([&](int rank) {
        if (!notes_.front().is_for(rank)) return;
        ++deliveries;
        if (auto error = error_of([&] { dogs_[rank].hear(notes_.front()); })) errors.emplace(rank, *error);
      });
    }
  }

  RankSet all_;
  RankSet late_;
  Key key_ = key_of(allreduce("loss"));
  std::deque<Watchdog> dogs_;
  std::deque<Note> notes_;
  std::map<int, Duration> waited_;
  Clock::time_point now_ = Clock::time_point() + 1h;
};

TEST(Watchdog, OneRankWarnsForAllEachMinute) {
  WatchedJob job(16, {5});
  job.run(59s);
  EXPECT_EQ(job.deliveries, 0);
  job.run(3s);
  EXPECT_THAT(job.warnings, ElementsAre(AllOf(HasSubstr("in allreduce 'loss' for rank 5.\n"),
                                              HasSubstr("rank 5: is running, but has not made this call"))));
  job.run(60s);
  EXPECT_EQ(job.warnings.size(), 2);
  EXPECT_EQ(job.deliveries, 2 * 2 * 15);
  EXPECT_THAT(job.errors, IsEmpty());
}

TEST(Watchdog, ATimeLimitReplacesTheStallLimitUnlessAShorterOneWasSet) {
  const auto fails_after = [](Duration time_limit, const Options& options, Duration expected) {
    WatchedJob job(2, {1}, options);
    job.time_limit = time_limit;
    job.run(expected, 400ms);
    const bool was_early = !job.errors.empty();
    job.run(4s);
    return !was_early && !job.errors.empty();
  };
  EXPECT_TRUE(fails_after(5s, {}, 5s));
  EXPECT_TRUE(fails_after(1h, {}, 1h));
  EXPECT_TRUE(fails_after(1h, {.stall_shutdown = 20s}, 19s));
  EXPECT_TRUE(fails_after(5s, {.stall_shutdown = 0s}, 5s));
}

TEST(Watchdog, InTheEndEveryRankFailsWithTheLateRanksStack) {
  WatchedJob job(3, {0}, {.stall_warning = 0s, .stall_shutdown = 10s});
  job.run(12s);
  EXPECT_THAT(job.warnings, IsEmpty());
  ASSERT_EQ(job.errors.size(), 3);
  for (const auto& [rank, error] : job.errors) {
    EXPECT_TRUE(is_error(error, ErrorCode::kStall, "rank 0 is at:\n    train.py:5\n"));
    EXPECT_EQ(error.peer(), 0);
  }
}

TEST(Watchdog, BlamesAStoppedRankAndNotThoseBehindIt) {
  WatchedJob job(5, {1}, {.stall_warning = 0s, .stall_shutdown = 10s});
  job.silent = {2, 3, 4};
  job.behind_another = {3, 4};
  job.run(15s);
  EXPECT_TRUE(is_error(job.errors.at(0), ErrorCode::kStall, "rank 2: does not answer"));
  EXPECT_TRUE(is_error(job.errors.at(0), ErrorCode::kStall, "ranks 3-4: cannot be reached past that"));
  EXPECT_EQ(job.errors.at(0).peer(), 2);
}

TEST(Watchdog, AStoppedRankFailsTheJobAtTheLimitAndNoLater) {
  for (const Duration limit : {3s, 10s, 120s, 121s}) {
    for (const int stopped : {0, 2}) {
      WatchedJob job(3, {}, {.stall_shutdown = limit});
      job.silent = {stopped};
      job.run(limit - 50ms);
      EXPECT_THAT(job.errors, IsEmpty());
      job.run(300ms);
      ASSERT_EQ(job.errors.size(), 2);
      EXPECT_EQ(job.errors.at(1).peer(), stopped);
    }
  }
}

TEST(Watchdog, ARankThatIsResumedBeforeTheLimitGetsItsWarningAndNoError) {
  WatchedJob job(2, {}, {.stall_warning = 8s, .stall_shutdown = 11s});
  job.silent = {1};
  job.run(10500ms);
  EXPECT_THAT(job.warnings, ElementsAre(HasSubstr("rank 1: does not answer")));
  EXPECT_THAT(job.errors, IsEmpty());
}

TEST(Watchdog, TheTimeOfASuspendedJobDoesNotCount) {
  WatchedJob job(2, {1});
  job.run(30s);
  job.run(5h, /*tick=*/5h);
  job.run(20s);
  EXPECT_THAT(job.warnings, IsEmpty());
  EXPECT_THAT(job.errors, IsEmpty());
}

TEST(Watchdog, ALimitOfZeroIsNever) {
  WatchedJob job(2, {1}, {.stall_warning = 0s, .stall_shutdown = 0s});
  job.run(40min, /*tick=*/400ms);
  EXPECT_EQ(job.deliveries, 0);
  EXPECT_THAT(job.errors, IsEmpty());
}

}  // namespace
}  // namespace hvd::test
