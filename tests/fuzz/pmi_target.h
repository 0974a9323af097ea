#pragma once

#include <set>
#include <stdexcept>

#include "core/pmi/service.h"
#include "tests/support/random.h"

/// What both the seeded test and libFuzzer run. An input is a series of records: a byte that picks a
/// connection, a byte with a length, and bytes that arrive on it. A length of 0 closes the connection.
namespace hvd::test::pmi_fuzz {

using namespace core::pmi;

/// Connections 0 and 1 are the job's two ranks. The other two do not know the secret.
inline constexpr int kRanks = 2;
inline constexpr int kConnections = 4;

inline void require(bool condition, const char* promise) {
  if (!condition) throw std::logic_error(promise);
}

/// Returns how many answers the ranks got.
inline size_t run(std::string_view input) {
  const Rendezvous rendezvous{.master_port = 29500, .secret = "secret"};
  Service service(rendezvous, kRanks, "job");
  for (int connection = 0; connection < kConnections; ++connection)
    service.connect(connection, cat(connection));
  // With an odd first byte rank 1 has yet to come, so that there is a place to take.
  const int joined = !input.empty() && input[0] % 2 != 0 ? 1 : kRanks;
  for (int rank = 0; rank < joined; ++rank) {
    service.receive(rank, cat("cmd=join size=2 nonce=n rank=", rank,
                              " proof=", rendezvous.proof(cat(rank), cat(rank), "n"), "\n"));
    require(service.is_admitted(rank), "a rank is admitted");
  }
  service.take_replies();

  size_t answers = 0;
  std::set<int> closed;
  while (input.size() >= 2) {
    const int connection = static_cast<uint8_t>(input[0]) % kConnections;
    const std::string_view bytes = input.substr(2, static_cast<uint8_t>(input[1]));
    input.remove_prefix(2 + bytes.size());
    bytes.empty() ? service.disconnect(connection) : service.receive(connection, bytes);
    require(connection < joined || !service.is_admitted(connection), "nobody else is admitted");
    for (const Service::Reply& reply : service.take_replies()) {
      require(!closed.contains(reply.connection), "a closed connection gets nothing");
      require(reply.line.find('\n') == std::string::npos, "a reply is one line");
      require(connection < joined || reply.connection == connection, "the ranks hear nothing of outsiders");
      const bool is_refusal = reply.line.empty() || reply.line == "cmd=refused reason=secret";
      require(reply.connection < joined || is_refusal, "an outsider learns nothing");
      if (reply.line.empty()) closed.insert(reply.connection);
      answers += is_refusal ? 0 : 1;
    }
  }
  return answers;
}

/// Records of well-formed commands, in a senseless order.
inline std::string commands(int seed) {
  static const std::vector<std::string> kCommands = {"init",
                                                     "get_maxes",
                                                     "get_appnum",
                                                     "get_my_kvsname",
                                                     "get_universe_size",
                                                     "barrier_in",
                                                     "finalize",
                                                     "put key=a value=b",
                                                     "get key=a",
                                                     "get key=PMI_process_mapping",
                                                     "wait",
                                                     "give_up",
                                                     "blame rank=1",
                                                     "join rank=1 size=2 nonce=n proof=0"};
  Random random(seed);
  std::string input;
  for (int count = 1 + random.below(20); count > 0; --count) {
    const std::string line = cat("cmd=", kCommands[random.below(kCommands.size())], "\n");
    input += {static_cast<char>(random.below(kConnections)), static_cast<char>(line.size())};
    input += line;
  }
  return input;
}

}  // namespace hvd::test::pmi_fuzz
