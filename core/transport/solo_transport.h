#pragma once

#include <utility>

#include "core/negotiation/negotiator.h"
#include "core/transport/transport.h"
#include "ops/cpu/solo_backend.h"

namespace hvd::core {

/// A job of one rank: every request is decided as it is announced.
class SoloTransport final : public Transport {
 public:
  Placement placement() const override { return {}; }
  ops::Waiter& waiter() override { return waiter_; }

  void announce(std::span<const Announcement> announcements) override {
    for (const Announcement& announcement : announcements) negotiator_.receive(announcement, decided_);
  }

  bool receive(Batch& batch) override {
    batch = std::exchange(decided_, {});
    return !batch.empty();
  }

  bool has_news() override { return !decided_.empty(); }
  Duration sleep_limit(bool /*is_waiting*/) const override { return Duration::max(); }
  std::unique_ptr<ops::Backend> make_backend(int /*set*/, const RankSet& /*members*/) override {
    return ops::make_solo_backend();
  }
  void check_peers() override {}
  void close(std::optional<int> /*culprit*/) override {}

 private:
  ops::Doorbell doorbell_;
  ops::Waiter waiter_{doorbell_, /*crowded=*/false};
  Negotiator negotiator_{1};
  Batch decided_;
};

}  // namespace hvd::core
