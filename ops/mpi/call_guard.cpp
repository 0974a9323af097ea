#include "ops/mpi/call_guard.h"

namespace hvd::ops::mpi {
namespace {

thread_local CallGuard* current_guard = nullptr;
struct sigaction earlier_fault_action {};

}  // namespace

CallGuard::CallGuard() {
  current_guard = this;
  ++started;
}

CallGuard::~CallGuard() {
  current_guard = nullptr;
  ++returned;
}

void CallGuard::enable() {
  is_enabled = true;
  struct sigaction action {};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
  struct sigaction earlier {};
  sigaction(SIGSEGV, &action, &earlier);
  if (earlier.sa_sigaction != on_fault) earlier_fault_action = earlier;
}

void CallGuard::on_fault(int signal, siginfo_t* details, void* context) {
  // MPICH follows a null request after a send has failed. Python's faulthandler raises that fault anew.
  constexpr uintptr_t kFirstPage = 4096;
  const bool may_be_null =
      details->si_code == SI_TKILL || reinterpret_cast<uintptr_t>(details->si_addr) < kFirstPage;
  if (may_be_null && is_in_call() && current_guard != nullptr) {
    has_crashed = true;
    siglongjmp(current_guard->escape_, 1);
  }
  if ((earlier_fault_action.sa_flags & SA_SIGINFO) != 0) {
    return earlier_fault_action.sa_sigaction(signal, details, context);
  }
  sigaction(signal, &earlier_fault_action, nullptr);
  raise(signal);
}

}  // namespace hvd::ops::mpi
