#include "ops/shm/rendezvous.h"

#include <poll.h>

#include <array>
#include <cstring>
#include <optional>
#include <thread>

#include "ops/base/error.h"
#include "ops/base/processes.h"
#include "ops/base/unix_socket.h"
#include "ops/rank_set.h"
#include "ops/shm/segment.h"

// A follower sends "<position> <size> <version>", gets the memory, says that it has entered, and is told when
// all have. In place of any answer the leader may send a refusal, which is the text of an error.
namespace hvd::ops::shm {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kOk = "ok";
/// Precedes the rank that is to blame, at the end of an error's text.
constexpr std::string_view kBlame = "\t";

struct Packet {
  std::string text;  ///< Empty once the peer has hung up.
  File file;
};

struct alignas(cmsghdr) FileSpace : std::array<char, CMSG_SPACE(sizeof(int))> {};

File new_socket() {
  File socket(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket.is_open()) fail_system("create a socket");
  return socket;
}

bool is_same_user(const File& socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

/// A peer that has gone shows at the next `receive`.
void send(const File& socket, std::string_view text, const File& file = File()) {
  iovec body{const_cast<char*>(text.data()), text.size()};
  msghdr message{.msg_iov = &body, .msg_iovlen = 1};
  FileSpace space{};
  if (file.is_open()) {
    message.msg_control = space.data();
    message.msg_controllen = space.size();
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    *header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    const int descriptor = file.get();
    std::memcpy(CMSG_DATA(header), &descriptor, sizeof(descriptor));
  }
  sendmsg(socket.get(), &message, MSG_NOSIGNAL);
}

class Rendezvous {
 public:
  explicit Rendezvous(const RendezvousOptions& options)
      : options_(options), address_(socket_name(options.job)), patience_(options.timeout) {}

  void lead(const std::function<void(const File&)>& enter) {
    std::vector<File> followers(options_.ranks.size());
    try {
      admit(followers);
      const File memory = Segment::create(static_cast<int>(followers.size()));
      enter(memory);
      for (size_t i = 1; i < followers.size(); ++i) send(followers[i], kOk, memory);
      for (size_t i = 1; i < followers.size(); ++i) expect_ok(followers[i], i);
      for (size_t i = 1; i < followers.size(); ++i) send(followers[i], kOk);
    } catch (const Error& error) {
      const std::string culprit = error.peer() < 0 ? "" : cat(kBlame, error.peer());
      for (const File& follower : followers) send(follower, error.what() + culprit);
      throw;
    }
  }

  void follow(const std::function<void(const File&)>& enter) {
    const File leader = connect_to_leader();
    send(leader, cat(options_.self, " ", options_.ranks.size(), " ", HVDCPP_VERSION));
    patience_ = options_.timeout + 1s;  // The leader knows who is missing, so let it time out first.
    enter(expect_ok(leader, 0));
    send(leader, kOk);
    expect_ok(leader, 0);
  }

 private:
  /// Waits a moment for `socket`, if any, to be readable. Only time spent here counts toward the timeout,
  /// so a job that is suspended and resumed does not run out of it.
  bool pause(const File& socket, const RankSet& awaited, std::chrono::milliseconds moment = 50ms) {
    pollfd readable{.fd = socket.get(), .events = POLLIN};
    const auto start = Clock::now();
    if (poll(&readable, 1, static_cast<int>(moment.count())) > 0) return true;
    const Duration waited = std::min<Duration>(Clock::now() - start, moment);  // A signal ends it early.
    patience_ -= waited;
    if (options_.check) options_.check();
    look_in_other_networks(waited);
    if (patience_ > 0s) return false;
    throw absence_of(awaited, options_.timeout);
  }

  /// An abstract socket cannot be reached from another network namespace. The search is slow, so it is made
  /// ever more rarely.
  void look_in_other_networks(Duration waited) {
    waited_ += waited;
    if (!process_elsewhere_ && waited_ >= next_search_) {
      next_search_ *= 2;
      process_elsewhere_ = find_in_other_network(socket_name(options_.job));
    }
    if (!process_elsewhere_ || (patience_ > 0s && !options_.is_job_random)) return;
    fail(ErrorCode::kSystem, "rank ", options_.ranks[options_.self], " and process ", *process_elsewhere_,
         " of its job are in different network namespaces, so they cannot meet to share memory. Start all "
         "ranks of a host in one namespace, or give each namespace to hvdrun as a host of its own.");
  }

  Packet receive(const File& socket, const RankSet& sender) {
    while (!pause(socket, sender)) continue;
    std::array<char, 1024> text{};
    iovec body{text.data(), text.size()};
    FileSpace space{};
    msghdr message{
        .msg_iov = &body, .msg_iovlen = 1, .msg_control = space.data(), .msg_controllen = space.size()};
    const ssize_t size = recvmsg(socket.get(), &message, MSG_CMSG_CLOEXEC);
    if (size <= 0) return {};
    int descriptor = -1;
    if (const cmsghdr* header = CMSG_FIRSTHDR(&message)) {
      std::memcpy(&descriptor, CMSG_DATA(header), sizeof(descriptor));
    }
    return {std::string(text.data(), static_cast<size_t>(size)), File(descriptor)};
  }

  File expect_ok(const File& socket, size_t position) {
    const int peer = options_.ranks[position];
    Packet packet = receive(socket, {peer});
    if (packet.text.empty())
      throw Error(ErrorCode::kPeerLost, cat("rank ", peer, " ended during init()"), peer);
    if (packet.text == kOk) return std::move(packet.file);
    const size_t blame = packet.text.rfind(kBlame);
    const long culprit = blame == std::string::npos ? -1 : std::strtol(&packet.text[blame + 1], nullptr, 10);
    throw Error(ErrorCode::kPeerLost, packet.text.substr(0, blame), static_cast<int>(culprit));
  }

  /// The listener closes before any follower is let go, so a later init() never reaches this one.
  void admit(std::vector<File>& followers) {
    const File listener = new_socket();
    if (bind(listener.get(), address_.get(), address_.size()) != 0 ||
        listen(listener.get(), SOMAXCONN) != 0) {
      fail_system(cat("open the rendezvous socket of job '", options_.job, "' (do two processes claim rank ",
                      options_.ranks[0], "?)"));
    }
    for (RankSet missing(std::span(options_.ranks).subspan(1)); !missing.empty();) {
      if (!pause(listener, missing)) continue;
      File follower(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
      if (!follower.is_open()) fail_system("accept a rank's connection");
      if (!is_same_user(follower)) continue;
      const std::string hello = receive(follower, missing).text;
      if (hello.empty()) continue;
      const size_t position = std::strtoul(hello.c_str(), nullptr, 10);
      if (const auto refusal = objection(hello, position, followers)) {
        send(follower, *refusal);
        throw Error(ErrorCode::kMismatch, *refusal);
      }
      followers[position] = std::move(follower);
      missing = missing.without({options_.ranks[position]});
    }
  }

  std::optional<std::string> objection(const std::string& hello, size_t position,
                                       const std::vector<File>& followers) const {
    const auto fields = split(hello, ' ');
    if (fields.size() != 3 || fields[1] != cat(followers.size()) || position >= followers.size()) {
      return cat("rank ", options_.ranks[0], " expects ", followers.size(),
                 " ranks on this host, but local rank ", position,
                 " expects another number. Start all ranks with one launcher command.");
    }
    const int rank = options_.ranks[position];
    if (fields[2] != HVDCPP_VERSION) {
      return cat("rank ", options_.ranks[0], " runs hvdcpp ", HVDCPP_VERSION, ", but rank ", rank, " runs ",
                 fields[2], ". Install the same version for all ranks.");
    }
    if (position == 0 || followers[position].is_open()) {
      return cat("two processes claim rank ", rank,
                 ". Let only one program of each rank call init() at a time.");
    }
    return std::nullopt;
  }

  File connect_to_leader() {
    for (auto moment = 1ms;; moment = std::min(moment + 1ms, 20ms)) {
      File socket = new_socket();
      if (connect(socket.get(), address_.get(), address_.size()) == 0) {
        if (is_same_user(socket)) return socket;
        fail(ErrorCode::kSystem, "another user holds the rendezvous socket of job '", options_.job,
             "'. Start the job again with hvdrun, which picks a name that cannot be guessed.");
      }
      pause(File(), {options_.ranks[0]}, moment);
    }
  }

  const RendezvousOptions& options_;
  AbstractAddress address_;
  Duration patience_;
  Duration waited_{};
  Duration next_search_ = 500ms;
  std::optional<int> process_elsewhere_;
};

}  // namespace

std::string socket_name(std::string_view job) { return cat("hvdcpp.", geteuid(), ".", job); }

Error absence_of(const RankSet& ranks, Duration timeout) {
  return {
      ErrorCode::kPeerLost,
      cat(ranks.to_string(), " did not reach init() within ", std::chrono::duration<double>(timeout).count(),
          " s. Check that every rank calls it, and that a host's ranks share one network namespace, or "
          "allow more time with hvdrun's --start-timeout or HOROVOD_START_TIMEOUT."),
      ranks.first()};
}

void meet(const RendezvousOptions& options, const std::function<void(const File&)>& enter) {
  Rendezvous rendezvous(options);
  if (options.self == 0) {
    rendezvous.lead(enter);
  } else {
    rendezvous.follow(enter);
  }
}

}  // namespace hvd::ops::shm
