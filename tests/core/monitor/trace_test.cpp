#include <gtest/gtest.h>

#include "core/monitor/clock_offset.h"
#include "core/monitor/trace_file.h"

namespace hvd::test {
namespace {

using namespace core;
using namespace std::chrono_literals;

TEST(JsonString, EscapesWhatWouldEndItAndKeepsCharacters) {
  EXPECT_EQ(json_string("a\"b\\c\n"), R"("a\u0022b\u005cc\u000a")");
  EXPECT_EQ(json_string("é€😀"), "\"é€😀\"");
}

TEST(JsonString, ReplacesEachByteThatIsNotUtf8) {
  EXPECT_EQ(json_string("\xff"), R"("\ufffd")");
  EXPECT_EQ(json_string("\xe2\x82"), R"("\ufffd\ufffd")");
  EXPECT_EQ(json_string("\xc0\x80"), R"("\ufffd\ufffd")");
  EXPECT_EQ(json_string("\xed\xa0\x80"), R"("\ufffd\ufffd\ufffd")");
}

/// A round trip from our time `at`, to a host whose clock is `ahead`.
void sound(ClockOffset& offset, Duration at, Duration ahead, Duration there, Duration back) {
  offset.note_delivery(at, at + there + ahead);
  offset.note_receipt(at + there + ahead, at + there + back);
}

TEST(ClockOffset, ClocksThatAgreeAreLeftAloneHoweverUnevenTheDelays) {
  ClockOffset offset;
  sound(offset, 100s, 0s, 20ms, 1ms);
  EXPECT_EQ(offset.get(), 0s);
}

TEST(ClockOffset, ASkewIsCorrectedToWithinTheQuickestDelivery) {
  for (const Duration ahead : {Duration(-7s), Duration(1h)}) {
    ClockOffset offset;
    sound(offset, 100s, ahead, 20ms, 1ms);
    sound(offset, 101s, ahead, 1ms, 9ms);
    EXPECT_LE(std::chrono::abs(offset.get() + ahead), 1ms);
  }
}

TEST(ClockOffset, FollowsAClockThatDrifts) {
  ClockOffset offset;
  sound(offset, 100s, 50ms, 1ms, 1ms);
  sound(offset, 900s, 20ms, 1ms, 1ms);
  EXPECT_LE(std::chrono::abs(offset.get() + 20ms), 1ms);
}

}  // namespace
}  // namespace hvd::test
