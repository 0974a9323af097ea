#include "core/pmi/service.h"

#include <gmock/gmock.h>

namespace hvd::test::pmi_service {
namespace {

using namespace core::pmi;
using testing::ElementsAre;

TEST(Hmac, GivesTheValuesOfRfc4231) {
  EXPECT_EQ(ops::hmac_sha256("Jefe", "what do ya want for nothing?"),
            "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
  EXPECT_EQ(
      ops::hmac_sha256(std::string(131, '\xaa'), "Test Using Larger Than Block-Size Key - Hash Key First"),
      "60e431591ee0b67f0d8a26aacbf5b77f8e0bc6213728c5140546040f0ee37f54");
}

TEST(PmiMapping, IsShortForBlocksAndForRounds) {
  EXPECT_EQ(process_mapping(std::vector{0, 0, 1, 1, 2, 2}), "(vector,(0,3,2))");
  EXPECT_EQ(process_mapping(std::vector{0, 1, 2, 0, 1, 2, 0}), "(vector,(0,3,1))");
  EXPECT_EQ(process_mapping(std::vector{0, 1, 1, 2, 1}), "(vector,(0,1,1),(1,1,2),(2,1,1),(1,1,1))");
}

TEST(PmiMapping, GivesEachRankAHostWhereTheTruthWouldNotFit) {
  std::vector<int> hosts;
  for (int host = 0; host < 200; ++host) hosts.insert(hosts.end(), 1 + host % 2, host);
  EXPECT_EQ(process_mapping(hosts), "(vector,(0,300,1))");
}

class PmiService : public testing::Test {
 protected:
  std::string join_line(int rank, int connection) const {
    return cat("cmd=join size=3 host=a nonce=n rank=", rank,
               " proof=", rendezvous.proof(cat(rank), cat(connection), "n"));
  }

  /// The replies, each after the number of its connection.
  std::vector<std::string> say(int connection, const std::string& line) {
    service.take_replies();
    service.receive(connection, line + "\n");
    return replies();
  }

  std::vector<std::string> replies() {
    std::vector<std::string> lines;
    for (const auto& reply : service.take_replies()) lines.push_back(cat(reply.connection, " ", reply.line));
    return lines;
  }

  void SetUp() override {
    for (int connection = 0; connection < 4; ++connection) service.connect(connection, cat(connection));
    for (const int rank : {0, 1}) say(rank, join_line(rank, rank));
  }

  Rendezvous rendezvous{.secret = "secret"};
  Service service{rendezvous, 3, "job"};
};

TEST_F(PmiService, AProofCannotBeReplayedOnAnotherConnection) {
  EXPECT_THAT(say(3, join_line(2, 2)), ElementsAre("3 cmd=refused reason=secret", "3 "));
  EXPECT_FALSE(service.has_started());
  say(2, join_line(2, 2));
  EXPECT_TRUE(service.has_started());
}

TEST_F(PmiService, ARankCannotBeTakenTwice) {
  EXPECT_THAT(say(3, join_line(1, 3)), ElementsAre("3 cmd=refused reason=taken", "3 "));
}

TEST_F(PmiService, OnlyTheFirstLossIsToldAndALateRankHearsOfItToo) {
  service.take_replies();
  service.disconnect(1);
  EXPECT_THAT(replies(), ElementsAre("1 ", "0 cmd=lost rank=1"));
  EXPECT_EQ(say(2, join_line(2, 2)).back(), "2 cmd=lost rank=1");
  service.disconnect(2);
  EXPECT_THAT(replies(), ElementsAre("2 "));
}

TEST_F(PmiService, RanksThatDoNotReachTheBarrierAreNamed) {
  say(2, join_line(2, 2));
  EXPECT_THAT(say(0, "cmd=give_up"), ElementsAre()) << "the start has overtaken it";
  say(0, "cmd=wait");
  say(2, "cmd=wait");
  EXPECT_THAT(say(0, "cmd=give_up"), testing::Contains("0 cmd=absent count=1 ranks=1"));
}

TEST_F(PmiService, ALineWithoutAnEndClosesItsConnection) {
  service.take_replies();
  service.receive(3, std::string(MessageReader::kLongestLine, 'x'));
  EXPECT_THAT(replies(), ElementsAre());
  service.receive(3, "x");
  EXPECT_THAT(replies(), ElementsAre("3 "));
}

TEST_F(PmiService, ARankCannotFillTheServersMemory) {
  say(2, join_line(2, 2));
  for (size_t key = 0; key < Service::kMostKeysOfRank; ++key) {
    ASSERT_THAT(say(2, cat("cmd=put value=v key=", key)), ElementsAre("2 cmd=put_result rc=0"));
  }
  EXPECT_THAT(say(2, "cmd=put value=v key=more"),
              ElementsAre("2 ", "1 cmd=lost rank=2", "0 cmd=lost rank=2"));
}

}  // namespace
}  // namespace hvd::test::pmi_service
