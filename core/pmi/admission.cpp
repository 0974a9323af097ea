#include "core/pmi/admission.h"

#include <thread>

namespace hvd::core::pmi {
namespace {

using namespace std::chrono_literals;

std::optional<Message> await_message(Link& link, Duration patience, const Check& interrupt) {
  for (const auto end = Clock::now() + patience; Clock::now() < end && !link.reader.has_overflowed();) {
    if (auto message = link.reader.next()) return message;
    if (!link.socket.await_input(kCheckInterval) && interrupt) interrupt();
    const std::optional<std::string> bytes = link.socket.receive();
    if (!bytes) break;
    link.reader.add(*bytes);
  }
  return link.reader.next();
}

[[noreturn]] void fail_as_refused(const Message& refusal, const Member& member) {
  const std::string_view reason = refusal.text("reason");
  const std::string lead = cat("init: rank 0 has refused rank ", member.rank, ", because ");
  if (reason == "size") {
    fail(ErrorCode::kMismatch, lead, "its job has ", refusal.number("size"), " ranks and not ", member.size,
         ". Give all ranks the same WORLD_SIZE.");
  }
  if (reason == "taken") {
    fail(ErrorCode::kMismatch, lead, "another process has that rank. Give each process a RANK of its own.");
  }
  fail(ErrorCode::kMismatch, lead,
       "their secrets differ. Give all ranks the same HVDCPP_JOB_SECRET, and each job a MASTER_PORT of its "
       "own.");
}

}  // namespace

bool gain_admission(Link& link, const Rendezvous& rendezvous, const Member& member, Duration patience,
                    const Check& interrupt) {
  // The server speaks first, so another program on this port is sent nothing.
  const std::optional<Message> greeting = await_message(link, patience, interrupt);
  if (!greeting || greeting->command() != "greeting" || greeting->number("job") != rendezvous.master_port)
    return false;
  const std::string_view challenge = greeting->text("nonce");
  const std::string nonce = ops::random_token();
  link.socket.send_line(cat("cmd=join rank=", member.rank, " size=", member.size, " host=", member.host,
                            " depth=", member.depth, " mpi=", member.needs_mpi ? 1 : 0,
                            " server=", link.socket.peer_address(), " nonce=", nonce,
                            " proof=", rendezvous.proof(cat(member.rank), challenge, nonce)));
  // To hang up now could end the job, for the server may have admitted this rank already.
  const std::optional<Message> answer = await_message(link, std::max<Duration>(patience, 30s), interrupt);
  if (!answer) return false;
  if (answer->command() == "refused") fail_as_refused(*answer, member);
  // A child trains alone, so only the job's own server may say that this process is one.
  if (!ops::equal_in_constant_time(answer->text("proof"), rendezvous.proof("server", challenge, nonce)))
    return false;
  if (answer->command() == "child") throw ChildOfRank();
  return true;
}

Link find_server(const Rendezvous& rendezvous, const Member& member, Duration timeout,
                 const Check& interrupt) {
  const std::vector<int> ports = rendezvous.ports();
  const auto start = Clock::now();
  std::string failure;
  for (size_t attempt = 0; attempt < ports.size() || Clock::now() - start < timeout; ++attempt) {
    const Duration waited = Clock::now() - start;
    if (attempt % ports.size() == 0) std::this_thread::sleep_for(std::min<Duration>(waited / 8, 200ms));
    if (interrupt) interrupt();
    const Duration patience = std::min<Duration>(2s, timeout / std::ssize(ports) + kCheckInterval);
    Link link{Socket::connect(rendezvous.address, ports[attempt % ports.size()], patience, failure)};
    if (!link.socket.is_open()) continue;
    if (gain_admission(link, rendezvous, member, patience, interrupt)) return link;
    failure = "another program answers there";
  }
  throw Error(ErrorCode::kPeerLost,
              cat("rank 0 did not reach init() within ", in_seconds(timeout), ", or rank ", member.rank,
                  " cannot reach it at ", rendezvous.address, ", port ", ports.front(),
                  ports.size() > 1 ? cat(" to ", ports.back()) : "", " (", failure, "). ", kStartAdvice),
              0);
}

}  // namespace hvd::core::pmi
