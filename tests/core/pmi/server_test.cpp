#include <gmock/gmock.h>
#include <netinet/in.h>

#include <future>

#include "core/pmi/client.h"

namespace hvd::test::pmi_server {
namespace {

using namespace core::pmi;
using namespace std::chrono_literals;
using core::Error;
using testing::HasSubstr;

constexpr auto kPatience = 30s;

class PmiServer : public testing::Test {
 protected:
  /// The kernel gives nobody else the port of a bound socket, and SO_REUSEADDR lets the server listen there.
  void SetUp() override {
    const int on = 1;
    setsockopt(reservation.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    ASSERT_EQ(bind(reservation.get(), reinterpret_cast<sockaddr*>(&address), size), 0);
    getsockname(reservation.get(), reinterpret_cast<sockaddr*>(&address), &size);
    rendezvous.port = ntohs(address.sin_port);
  }

  auto start(int rank, int size) const {
    return std::async(std::launch::async, [=, this] {
      return Client::join(rendezvous, {rank, size, "host"}, kPatience, {});
    });
  }

  Socket connect() const {
    std::string failure;
    return Socket::connect(rendezvous.address, rendezvous.port, kPatience, failure);
  }

  static bool gets_closed(const Socket& socket) {
    while (socket.await_input(kPatience)) {
      if (!socket.receive()) return true;
    }
    return false;
  }

  ops::File reservation{socket(AF_INET, SOCK_STREAM, 0)};
  Rendezvous rendezvous{.address = "127.0.0.1", .secret = "secret", .is_local = true};
};

TEST_F(PmiServer, RanksMeetThroughRubbishAndMoreSilentConnectionsThanItKeeps) {
  auto first = start(0, 2);
  std::vector<Socket> outsiders;
  while (outsiders.size() < Server::Limits().most_unadmitted + 20) {
    if (Socket socket = connect(); socket.is_open()) outsiders.push_back(std::move(socket));
  }
  for (const std::string& rubbish :
       {cat("GET / HTTP/1.1"), cat("cmd=put key=a"), std::string(9000, '\xff')}) {
    const Socket socket = connect();
    socket.send_line(rubbish);
    EXPECT_TRUE(gets_closed(socket));
  }
  EXPECT_TRUE(gets_closed(outsiders.front()));

  const auto second = start(1, 2).get();
  const auto server = first.get();
  EXPECT_EQ(second->job_name(), server->job_name());
  EXPECT_FALSE(connect().is_open()) << "it still listens";
  EXPECT_FALSE(server->has_lost_rank());
}

TEST_F(PmiServer, ASilentConnectionIsClosedInTime) {
  auto [own_end, server_end] = Socket::pair();
  const Server server(rendezvous, 2, std::move(server_end), {.time_to_join = 10ms});
  Link link{std::move(own_end)};
  EXPECT_TRUE(gain_admission(link, rendezvous, {0, 2}, kPatience, {}));
  EXPECT_TRUE(gets_closed(connect()));
}

TEST_F(PmiServer, ALocalServerListensAtNoOtherAddress) {
  auto [own_end, server_end] = Socket::pair();
  const Server server(rendezvous, 2, std::move(server_end), {});
  EXPECT_TRUE(connect().is_open());
  rendezvous.address = "127.0.0.2";
  EXPECT_FALSE(connect().is_open());
  own_end.shut_down();
}

TEST_F(PmiServer, ARankTrustsNoServerThatLacksTheSecret) {
  for (const char* command : {"admitted", "child"}) {
    auto [own_end, impostor] = Socket::pair();
    impostor.send_line("cmd=greeting job=0 nonce=n");
    impostor.send_line(cat("cmd=", command, " proof=", Rendezvous().proof("server", "n", "")));
    Link link{std::move(own_end)};
    EXPECT_FALSE(gain_admission(link, rendezvous, {1, 2}, kPatience, {}));
    EXPECT_THAT(impostor.receive().value_or("secret"), Not(HasSubstr("secret")));
  }
}

TEST_F(PmiServer, TheRankThatFailedFirstIsNamedAndNotTheOneThatEndedFirst) {
  std::array joining{start(0, 3), start(1, 3), start(2, 3)};
  std::array clients{joining[0].get(), joining[1].get(), joining[2].get()};
  clients[0]->blame(2);
  clients[0].reset();
  const Error loss = clients[1]->await_loss(kPatience).value_or(Error({}, "none"));
  EXPECT_THAT(loss.what(), HasSubstr("rank 2 has failed"));
  EXPECT_EQ(loss.peer(), 2);
}

}  // namespace
}  // namespace hvd::test::pmi_server
