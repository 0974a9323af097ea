#pragma once

#include <pthread.h>

#include <csignal>
#include <thread>
#include <utility>

#include "ops/base/error.h"

namespace hvd::ops {

/// Starts a named thread that leaves the process's signals to the application's threads.
template <class Body>
std::thread start_thread(const char* name, Body body) try {
  return std::thread([name, body = std::move(body)]() mutable {
    sigset_t signals;
    sigfillset(&signals);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigdelset(&signals, fault);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    pthread_setname_np(pthread_self(), name);
    body();
  });
} catch (const std::system_error& error) {
  fail_system(cat("start the thread ", name), error.code().value());
}

}  // namespace hvd::ops
