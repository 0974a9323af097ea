#include "core/transport/host_transport.h"

#include <deque>

#include "core/negotiation/codec.h"
#include "core/negotiation/negotiator.h"
#include "ops/shm/message_ring.h"
#include "ops/shm/shm_backend.h"

namespace hvd::core {
namespace {

class HostTransport final : public Transport {
 public:
  HostTransport(const ops::shm::RendezvousOptions& meeting, const Options& options)
      : size_(static_cast<int>(meeting.ranks.size())),
        host_(meeting, options.reduce_threads),
        log_(host_),
        encoder_(options.cache_capacity),
        decoders_(size_),
        negotiator_(size_) {}

  Placement placement() const override {
    const int rank = static_cast<int>(host_.self());
    return {.rank = rank, .size = size_, .local_rank = rank, .local_size = size_};
  }

  ops::Waiter& waiter() override { return host_.waiter(); }

  void announce(std::span<const Announcement> announcements) override {
    log_.append(encoder_.encode(announcements));
  }

  bool receive(Batch& batch) override {
    read_log();
    if (decided_.empty()) return false;
    batch = std::move(decided_.front());
    decided_.pop_front();
    return true;
  }

  bool has_news() override { return !decided_.empty() || log_.has_news(); }

  Duration sleep_limit(bool /*is_waiting*/) const override {
    return log_.has_unsent() ? std::chrono::microseconds(200) : Duration::max();
  }

  void send(const Note& note) override {
    log_.append(note.encode());
    for_each_recipient(note, [&](int rank) { host_.member(rank).doorbell.ring(); });
  }

  void set_listener(const NoteListener& listener) override { listener_ = listener; }

  bool takes_compute_time() const override { return !host_.has_spare_cores(); }

  std::unique_ptr<ops::Backend> make_backend(int set, const RankSet& members) override {
    return std::make_unique<ops::shm::ShmBackend>(host_, members, set);
  }

  void check_peers() override {
    read_log();
    host_.check_peers();
  }

  void close(std::optional<int> culprit) override { host_.leave(/*as_dead=*/culprit == placement().rank); }

 private:
  /// Reading to the end makes sure that the last rank to write wakes those who wait for it.
  void read_log() {
    log_.flush();
    while (const auto message = log_.read()) {
      message->text.starts_with(Note::kMark) ? deliver(Note::decode(message->text)) : negotiate(*message);
    }
  }

  template <class Visit>
  void for_each_recipient(const Note& note, const Visit& visit) const {
    for (int rank = 0; rank < size_; ++rank) {
      if (note.is_for(rank)) visit(rank);
    }
  }

  void deliver(const Note& note) {
    for_each_recipient(note, [&](int rank) { log_.alert(rank); });
    if (listener_ && note.is_for(placement().rank)) listener_(note);
  }

  void negotiate(const ops::shm::MessageRing::Message& message) {
    Batch batch;
    for (Announcement& announcement : decoders_[message.sender].decode_announcements(message.text)) {
      negotiator_.receive(std::move(announcement), batch);
    }
    if (batch.empty()) return;
    const RankSet* alerted = nullptr;
    for (const Decision& decision : batch) {
      const RankSet* members = negotiator_.sets().find(decision.key.request->set);
      if (members != nullptr && members != alerted) members->for_each([&](int rank) { log_.alert(rank); });
      alerted = members;
    }
    decided_.push_back(std::move(batch));
  }

  int size_;
  ops::shm::LocalPeers host_;
  ops::shm::MessageRing log_;
  Encoder encoder_;
  std::vector<Decoder> decoders_;
  Negotiator negotiator_;
  std::deque<Batch> decided_;
  NoteListener listener_;
};

}  // namespace

std::unique_ptr<Transport> make_host_transport(const Launch& launch, const Options& options,
                                               const Check& interrupt) {
  const ops::shm::RendezvousOptions meeting{.job = launch.job,
                                            .ranks = RankSet::range(0, launch.size).to_vector(),
                                            .self = launch.rank,
                                            .timeout = options.start_timeout,
                                            .check = interrupt};
  return std::make_unique<HostTransport>(meeting, options);
}

}  // namespace hvd::core
