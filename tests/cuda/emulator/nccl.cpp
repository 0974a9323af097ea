// The calls of nccl.h that the runtime makes, on non-blocking communicators.

#include <nccl.h>

#include <future>
#include <memory>
#include <random>
#include <set>
#include <utility>

#include "tests/cuda/emulator/arithmetic.h"
#include "tests/cuda/emulator/control.h"
#include "tests/cuda/emulator/mesh.h"

namespace hvd::emulator {

/// Outlives its handle while kernels are queued.
struct Link {
  int gpu = 0;
  int size = 0;
  int rank = 0;
  std::atomic<ncclResult_t> state = ncclInProgress;
  std::atomic<bool> broken = false;
  std::atomic<bool> aborted = false;
  std::atomic<int> queued_kernels = 0;
  std::optional<Mesh> mesh;
};

namespace {

enum class Verb { kAllReduce, kReduce, kReduceScatter, kAllGather, kBroadcast, kSend, kRecv };

struct Call {
  Verb verb;
  const void* in;
  void* out;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t op = ncclSum;
  /// The root, or the peer.
  int other = 0;

  size_t size() const { return count * size_of(type); }
};

struct Group {
  int depth = 0;
  ncclComm* comm = nullptr;
  CUstream_st* stream = nullptr;
  std::vector<Call> calls;
};

thread_local Group group;
thread_local bool has_communicator = false;
std::mutex links_mutex;
std::set<Link*> links;

std::string read(const void* address, size_t size) {
  return {reinterpret_cast<char*>(resolve(address, size)), size};
}
void write(void* address, const std::string& bytes) {
  std::memcpy(resolve(address, bytes.size()), bytes.data(), bytes.size());
}

void run_collective(Link& link, const Call& call) {
  std::string signature;
  for (const size_t field :
       {size_t(call.verb), call.count, size_t(call.type), size_t(call.op), size_t(call.other)}) {
    signature += std::to_string(field) + " ";
  }
  for (const std::string& theirs : link.mesh->share(signature)) {
    require(theirs == signature, "all ranks make the same calls in the same order");
  }
  const bool gives = call.verb != Verb::kBroadcast || call.other == link.rank;
  const size_t input_size = call.size() * (call.verb == Verb::kReduceScatter ? link.size : 1);
  std::vector<std::string> inputs = link.mesh->share(gives ? read(call.in, input_size) : "");
  if (call.verb == Verb::kReduce && call.other != link.rank) return;
  std::string result;
  if (call.verb == Verb::kAllGather || call.verb == Verb::kBroadcast) {
    for (const std::string& input : inputs) result += input;
    return write(call.out, result);
  }
  if (call.op == ncclAvg) {
    for (std::string& input : inputs) premultiply(input, call.type, link.size);
  }
  const ncclRedOp_t op = call.op == ncclAvg ? ncclSum : call.op;
  // Not in rank order, which NCCL does not keep either.
  result = inputs.back();
  for (int rank = link.size - 2; rank >= 0; --rank) accumulate(result, inputs[rank], call.type, op);
  write(call.out,
        call.verb == Verb::kReduceScatter ? result.substr(link.rank * call.size(), call.size()) : result);
}

void run_calls(Link& link, const std::vector<Call>& calls) {
  Mesh::Messages outgoing(link.size);
  Mesh::Messages incoming(link.size);
  for (const Call& call : calls) {
    if (call.verb == Verb::kSend) outgoing.at(call.other) = read(call.in, call.size());
    if (call.verb == Verb::kRecv) incoming.at(call.other).emplace();
    if (call.verb < Verb::kSend) run_collective(link, call);
  }
  link.mesh->exchange(outgoing, incoming);
  for (const Call& call : calls) {
    if (call.verb != Verb::kRecv) continue;
    require(incoming[call.other]->size() == call.size(), "a receive has the size of its send");
    write(call.out, *incoming[call.other]);
  }
}

void run_kernel(Link& link, const std::vector<Call>& calls) {
  while (link.broken && !link.aborted) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  try {
    if (!link.aborted) run_calls(link, calls);
  } catch (const Mesh::Aborted&) {
  }
  --link.queued_kernels;
}

ncclResult_t connect(Link& link, const std::string& name, const std::string& host) try {
  const auto places = link.mesh.emplace(name, link.size, link.rank, link.aborted)
                          .share(host + "/" + std::to_string(link.gpu));
  return std::set(places.begin(), places.end()).size() == places.size() ? ncclSuccess : ncclInvalidUsage;
} catch (const Mesh::Aborted&) {
  return ncclInternalError;
}

}  // namespace

void break_nccl(int gpu) {
  const std::scoped_lock lock(links_mutex);
  for (Link* link : links) {
    if (link->gpu == gpu) link->broken = true;
  }
}

}  // namespace hvd::emulator

using namespace hvd::emulator;

struct ncclComm {
  ncclComm() {
    const std::scoped_lock lock(links_mutex);
    link->gpu = current_gpu();
    require(!std::exchange(has_communicator, true), "a thread serves one communicator");
    links.insert(link.get());
  }
  ~ncclComm() {
    const std::scoped_lock lock(links_mutex);
    links.erase(link.get());
  }

  /// Like NCCL, does the work of a call later and on another thread.
  ncclResult_t defer(std::function<ncclResult_t()> work) {
    link->state = ncclInProgress;
    job = std::async(std::launch::async, [this, work = std::move(work)] {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
      link->state = work();
    });
    return ncclInProgress;
  }

  void require_ready() const {
    require(home == std::this_thread::get_id(), "a communicator stays on its thread");
    require(link->state == ncclSuccess, "a call waits until the last one has settled");
  }

  std::shared_ptr<Link> link = std::make_shared<Link>();
  std::thread::id home = std::this_thread::get_id();
  std::future<void> job;
};

namespace {

ncclResult_t add(const char* name, const Call& call, ncclComm* comm, cudaStream_t stream) {
  comm->require_ready();
  require(group.comm == nullptr || group.comm == comm, "a group has one communicator");
  require(call.count > 0 && (call.verb < Verb::kSend || call.other != comm->link->rank), "no call is idle");
  require(stream_of(stream).priority == kHighestPriority, "NCCL runs on a stream of the highest priority");
  trace(comm->link->gpu, name + (" " + std::to_string(call.size())));
  ncclGroupStart();
  group.comm = comm;
  group.stream = stream;
  group.calls.push_back(call);
  return ncclGroupEnd();
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclSystemError ? "system error" : "other error";
}
const char* ncclGetLastError(ncclComm_t /*comm*/) { return "emulated"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  std::snprintf(id->internal, sizeof(id->internal), "emulated-nccl.%u.%u", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* given) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  std::memcpy(&config, given, std::min(given->size, sizeof(config)));
  require(config.magic == 0xcafebeef && config.version >= NCCL_VERSION(2, 14, 0) && config.blocking == 0,
          "a communicator does not block");
  *comm = new ncclComm;
  Link& link = *(*comm)->link;
  link.size = size;
  link.rank = rank;
  trace(link.gpu, "ncclCommInitRankConfig");
  const char* host = std::getenv("NCCL_HOSTID");
  return (*comm)->defer([&link, id, host = std::string(host != nullptr ? host : "")] {
    return connect(link, id.internal, host);
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  *state = comm->link->broken ? ncclSystemError : comm->link->state.load();
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  comm->require_ready();
  require(comm->link->queued_kernels == 0, "a communicator is closed only when its kernels have run");
  // Newer versions wait for the other ranks here.
  return comm->defer([&link = *comm->link] {
    try {
      link.mesh->share("finalize");
    } catch (const Mesh::Aborted&) {
    }
    return ncclSuccess;
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  comm->require_ready();
  trace(comm->link->gpu, "ncclCommDestroy");
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  trace(comm->link->gpu, "ncclCommAbort");
  comm->link->aborted = true;
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  require(group.depth > 0, "a group ends only after it has started");
  if (--group.depth > 0 || group.comm == nullptr) return ncclSuccess;
  const Group ended = std::exchange(group, {});
  return ended.comm->defer([ended, link = ended.comm->link] {
    ++link->queued_kernels;
    ended.stream->enqueue([link, calls = ended.calls] { run_kernel(*link, calls); });
    return ncclSuccess;
  });
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return add("ncclAllReduce", {Verb::kAllReduce, in, out, count, type, op}, comm, stream);
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return add("ncclReduce", {Verb::kReduce, in, out, count, type, op, root}, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  return add("ncclReduceScatter", {Verb::kReduceScatter, in, out, count, type, op}, comm, stream);
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return add("ncclAllGather", {Verb::kAllGather, in, out, count, type}, comm, stream);
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return add("ncclBroadcast", {Verb::kBroadcast, in, out, count, type, ncclSum, root}, comm, stream);
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add("ncclSend", {Verb::kSend, in, nullptr, count, type, ncclSum, peer}, comm, stream);
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add("ncclRecv", {Verb::kRecv, nullptr, out, count, type, ncclSum, peer}, comm, stream);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
