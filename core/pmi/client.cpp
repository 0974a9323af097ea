#include "core/pmi/client.h"

#include <poll.h>

#include <array>

#include "ops/base/thread.h"

namespace hvd::core::pmi {
namespace {

using namespace std::chrono_literals;

Error absence_in(const Message& report, Duration timeout) {
  RankSet listed;
  for (const std::string& rank : split(report.text("ranks"), ',')) {
    listed.add(std::max(0, Message("rank=" + rank).number("rank")));
  }
  const int more = report.number("count") - listed.size();
  return {ErrorCode::kPeerLost,
          cat(listed.to_string(), more > 0 ? cat(" and ", more, " more") : "",
              " did not reach init() within ", in_seconds(timeout), ". ", kStartAdvice),
          listed.empty() ? -1 : listed.first()};
}

}  // namespace

std::unique_ptr<Client> Client::join(const Rendezvous& rendezvous, const Member& member, Duration timeout,
                                     const Check& interrupt) {
  std::unique_ptr<Client> client(new Client);
  client->member_ = member;
  client->timeout_ = timeout;
  if (member.rank == 0) {
    auto [own_end, server_end] = Socket::pair();
    client->link_.socket = std::move(own_end);
    client->server_.emplace(rendezvous, member.size, std::move(server_end), Server::Limits{});
    if (!gain_admission(client->link_, rendezvous, member, 1h, interrupt))
      fail(ErrorCode::kSystem, "init: rank 0's own server has ended.");
  } else {
    client->link_ = find_server(rendezvous, member, timeout, interrupt);
  }
  client->thread_ = ops::start_thread("hvd-pmi", [self = client.get()] { self->run(); });
  client->await([&] { return client->host_count_ > 0; }, timeout, interrupt);
  return client;
}

Client::~Client() {
  link_.socket.shut_down();
  if (thread_.joinable()) thread_.join();
}

std::string Client::own_address() const {
  const std::string own = link_.socket.own_address();
  return own.empty() ? server_address_ : own;
}

void Client::await(const std::function<bool()>& is_done, Duration timeout, const Check& interrupt) {
  // It counts short waits, so that a job that is suspended and resumed does not run out of time.
  for (Duration waited{};; waited += kCheckInterval) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kCheckInterval, [&] { return is_done() || ending_ || is_child_; });
    if (is_done()) return;
    if (is_child_) throw ChildOfRank();
    if (ending_) throw Error(*ending_);
    if (waited > timeout) link_.socket.send_line("cmd=give_up");  // The server answers with who is absent.
    if (waited - 5s > timeout)
      throw Error(ErrorCode::kPeerLost, "rank 0 has stopped answering during init().", 0);
    lock.unlock();
    if (interrupt) interrupt();
  }
}

void Client::barrier(Duration timeout, const Check& interrupt) {
  const int count = ++barriers_entered_;
  send("cmd=wait");
  await([&] { return barriers_passed_ >= count; }, timeout, interrupt);
}

std::optional<Error> Client::await_loss(Duration patience) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, patience, [&] { return ending_.has_value(); });
  return ending_;
}

void Client::blame(int culprit) {
  send(cat("cmd=blame rank=", culprit));
  // Rank 0's server must have told the others before its process ends.
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, 500ms, [&] { return blamed_ || ending_; });
}

void Client::send(std::string_view line) {
  const std::scoped_lock lock(mutex_);
  link_.socket.send_line(line);
}

void Client::run() {
  const Socket& mpi = mpi_ends_.first;
  MessageReader from_mpi;
  std::array<pollfd, 2> requests{{{link_.socket.descriptor(), POLLIN, 0}, {mpi.descriptor(), POLLIN, 0}}};
  while (!link_.reader.has_overflowed()) {
    while (const auto message = link_.reader.next()) handle(*message);
    while (const auto message = from_mpi.next()) {
      // MPI exits after an abort. Until then the connection stays, to learn whether a death was the cause.
      if (message->command() != "abort") send(message->line());
    }
    tell_of_loss();
    poll(requests.data(), requests.size(), -1);
    const std::optional<std::string> news = link_.socket.receive();
    if (!news) break;
    link_.reader.add(*news);
    const std::optional<std::string> commands = mpi.receive();
    from_mpi.add(commands.value_or(""));
    if (!commands) requests[1].fd = -1;
  }
  handle(Message("cmd=lost rank=0"));
  tell_of_loss();
}

void Client::set_on_loss(std::function<void(const Error&)> on_loss) {
  const std::scoped_lock lock(mutex_);
  on_loss_ = std::move(on_loss);
}

void Client::tell_of_loss() {
  std::unique_lock lock(mutex_);
  if (!ending_ || !on_loss_) return;
  const Error loss = *ending_;
  const auto on_loss = std::exchange(on_loss_, nullptr);
  lock.unlock();
  on_loss(loss);
}

void Client::handle(const Message& message) {
  const std::scoped_lock lock(mutex_);
  const std::string_view command = message.command();
  if (command == "start") {
    job_name_ = message.text("name");
    server_address_ = message.text("server");
    host_count_ = message.number("hosts");
    needs_mpi_ = message.number("mpi") == 1;
  } else if (command == "child") {
    is_child_ = true;
  } else if (command == "go") {
    ++barriers_passed_;
  } else if (command == "blamed") {
    blamed_ = message.number("rank");
  } else if (command == "lost") {
    lose(message.number("rank"));
  } else if (command == "absent") {
    end(absence_in(message, timeout_));
  } else {
    mpi_ends_.first.send_line(message.line());
  }
  changed_.notify_all();
}

void Client::lose(int rank) {
  if (host_count_ == 0) return end({ErrorCode::kPeerLost, cat("rank ", rank, " ended during init()."), rank});
  const int culprit = blamed_.value_or(rank);
  const char* fate = blamed_ && culprit != rank ? " has failed" : " has died";
  end(Error::shutdown(ErrorCode::kPeerLost, cat("rank ", culprit, fate, "; its own output may say why."),
                      culprit));
}

void Client::end(Error reason) {
  if (!ending_) ending_ = std::move(reason);
  is_over_ = true;
  changed_.notify_all();
}

}  // namespace hvd::core::pmi
