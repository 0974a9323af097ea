#include "ops/shm/lifeline.h"

#include <cerrno>

#include "ops/base/thread.h"

namespace hvd::ops::shm {

Lifeline::Lifeline(Member& self) {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&self.lifeline, &attributes);
  pthread_mutexattr_destroy(&attributes);

  std::promise<void> locked;
  const std::future<void> is_locked = locked.get_future();
  holder_ = start_thread("hvd-lifeline",
                         [&self, locked = std::move(locked), release = release_.get_future()]() mutable {
                           pthread_mutex_lock(&self.lifeline);
                           self.presence = Presence::kPresent;
                           locked.set_value();
                           release.wait();
                           auto present = Presence::kPresent;
                           self.presence.compare_exchange_strong(present, Presence::kLeft);
                           pthread_mutex_unlock(&self.lifeline);
                         });
  is_locked.wait();
}

Lifeline::~Lifeline() {
  release_.set_value();
  holder_.join();
}

bool Lifeline::has_died(Member& member) {
  if (member.presence == Presence::kPresent) {
    const int status = pthread_mutex_trylock(&member.lifeline);
    if (status == EOWNERDEAD) member.presence = Presence::kDead;
    if (status == EOWNERDEAD || status == 0) pthread_mutex_unlock(&member.lifeline);
  }
  return member.presence == Presence::kDead;
}

}  // namespace hvd::ops::shm
