#include "core/transport/transport.h"

#include <deque>

#include "core/negotiation/codec.h"
#include "core/negotiation/negotiator.h"
#include "core/transport/combining_transport.h"
#include "ops/shm/exchanger.h"

namespace hvd::core {
namespace {

class HostTransport final : public SharedMemoryTransport {
 public:
  HostTransport(const ops::shm::RendezvousOptions& rendezvous, const Options& options)
      : SharedMemoryTransport(rendezvous, options),
        exchanger_(peers_),
        encoder_(options.cache_capacity),
        decoders_(size_),
        negotiator_(size_) {}

  void announce(std::span<const Announcement> announcements) override {
    const std::string_view message = encoder_.encode(announcements);
    // A rank that has left sends nothing more, so its departure waits for its notes, such as its last spans.
    const auto is_departure = [](const Announcement& a) { return a.key.request->kind == Kind::kLeave; };
    if (!behind_notes_.empty() ||
        (mailbox_.has_unsent() && std::ranges::any_of(announcements, is_departure))) {
      behind_notes_.emplace_back(message);
    } else {
      ring_.append(message);
    }
  }

  ops::shm::Exchanger* exchanger() override {
    const bool is_quiet = !negotiator_.has_undecided() && !has_unsent() && !has_news();
    return is_quiet ? &exchanger_ : nullptr;
  }

  void receive_notes() override {
    while (const auto message = mailbox_.receive()) {
      if (listener_) listener_(Note::decode(message->text));
    }
  }

 private:
  /// Notes are written before announcements and read after them. So a note that fits into its pipe arrives
  /// before any decision that needed a later announcement of its sender.
  void exchange_messages() override {
    mailbox_.flush();
    for (; !behind_notes_.empty() && !mailbox_.has_unsent(); behind_notes_.pop_front()) {
      ring_.append(behind_notes_.front());
    }
    ring_.flush();
    // Reading to the end makes sure that the last rank to write wakes those who wait for it.
    while (const auto message = ring_.read()) negotiate(*message);
    receive_notes();
  }

  void negotiate(const ops::shm::MessageRing::Message& message) {
    Batch batch;
    for (Announcement& announcement : decoders_[message.sender].decode_announcements(message.text)) {
      negotiator_.receive(std::move(announcement), batch);
    }
    if (batch.empty()) return;
    wake_members(batch, message.sender);
    decided_.push_back(std::move(batch));
  }

  void wake_members(const Batch& batch, size_t sender) {
    const RankSet* alerted = nullptr;
    for (const Decision& decision : batch) {
      const Request& request = *decision.key.request;
      if (request.kind == Kind::kSend) {
        ring_.alert(decision.value);
        ring_.alert(request.target);
      }
      if (is_point_to_point(request.kind)) continue;
      const RankSet* members = negotiator_.sets().members_of(request);
      if (members == nullptr) members = &negotiator_.sets().everyone();  // This batch has removed the set.
      if (members != alerted) members->for_each([&](int rank) { ring_.alert(rank); });
      alerted = members;
      // Nobody waits for another rank's departure, so a driver could stop reading just before it.
      if (request.kind != Kind::kLeave || sender != peers_.self()) continue;
      for (ops::shm::Member& member : peers_.segment().members()) member.doorbell.ring();
    }
  }

  ops::shm::Exchanger exchanger_;
  std::deque<std::string> behind_notes_;  // This rank's departure, and what it has announced since.
  Encoder encoder_;
  std::vector<Decoder> decoders_;
  Negotiator negotiator_;
};

}  // namespace

std::unique_ptr<Transport> make_host_transport(const Launch& launch, const Options& options,
                                               const Check& interrupt) {
  const ops::shm::RendezvousOptions rendezvous{.job = launch.job,
                                               .ranks = RankSet::range(0, launch.size).to_vector(),
                                               .self = launch.rank,
                                               .timeout = options.start_timeout,
                                               .check = interrupt,
                                               .is_job_random = launch.launcher == Launcher::kHvdrun};
  // Up to that many ranks, it is also quicker for each to read every announcement.
  if (std::cmp_greater(launch.size, ops::shm::kMostExchanging)) {
    return std::make_unique<CombiningTransport>(rendezvous, options);
  }
  return std::make_unique<HostTransport>(rendezvous, options);
}

}  // namespace hvd::core
