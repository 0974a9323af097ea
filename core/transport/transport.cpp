#include "core/transport/transport.h"

#include "core/transport/host_transport.h"
#include "core/transport/solo_transport.h"

namespace hvd::core {

std::unique_ptr<Transport> connect(const Launch& launch, const Options& options, const Check& interrupt) {
  if (launch.size == 1) return std::make_unique<SoloTransport>();
  if (launch.local_size == launch.size) return make_host_transport(launch, options, interrupt);
  fail(ErrorCode::kUnsupported, "this job spans several hosts, and hvdcpp runs on one.");
}

}  // namespace hvd::core
