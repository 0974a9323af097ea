// The calls of nccl.h that only torch's own backend "nccl" makes, which hvdbench needs as a peer.

#include <nccl.h>

#include <cstring>

#include "tests/cuda/emulator/arithmetic.h"
#include "tests/cuda/emulator/caller.h"

namespace hvd::emulator {

int callers_gpu() {
  int gpu = 0;
  cudaGetDevice(&gpu);
  return gpu;
}

/// torch also calls NCCL on its current stream, which may be the default one.
CUstream_st& callers_stream(CUstream stream) {
  CUcontext context = nullptr;
  cuDevicePrimaryCtxRetain(&context, callers_gpu());
  cuCtxPushCurrent(context);
  CUstream_st& found = stream_of(stream);
  cuCtxPopCurrent(&context);
  return found;
}

}  // namespace hvd::emulator

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

ncclResult_t ncclCommRegister(ncclComm* const /*comm*/, void* memory, size_t /*size*/, void** handle) {
  *handle = memory;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm* const /*comm*/, void* /*handle*/) { return ncclSuccess; }

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  using namespace hvd::emulator;
  int ranks = 0;
  int rank = 0;
  ncclCommCount(comm, &ranks);
  ncclCommUserRank(comm, &rank);
  const size_t size = count * size_of(type);
  ncclGroupStart();
  for (int peer = 0; peer < ranks; ++peer) {
    const std::byte* sent = static_cast<const std::byte*>(in) + peer * size;
    std::byte* received = static_cast<std::byte*>(out) + peer * size;
    if (peer == rank) {
      callers_stream(stream).enqueue(
          [=] { std::memcpy(resolve(received, size), resolve(sent, size), size); });
    } else {
      ncclSend(sent, count, type, peer, comm, stream);
      ncclRecv(received, count, type, peer, comm, stream);
    }
  }
  return ncclGroupEnd();
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
