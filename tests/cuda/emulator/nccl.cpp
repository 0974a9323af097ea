// The calls of nccl.h that the runtime makes, on blocking and non-blocking communicators of each version.

#include <nccl.h>
#include <pthread.h>
#include <sys/utsname.h>

#include <algorithm>
#include <array>
#include <future>
#include <memory>
#include <random>
#include <set>
#include <utility>

#include "tests/cuda/emulator/arithmetic.h"
#include "tests/cuda/emulator/caller.h"
#include "tests/cuda/emulator/control.h"
#include "tests/cuda/emulator/mesh.h"

namespace hvd::emulator {

/// Outlives its handle while kernels are queued.
struct Link {
  std::string id;
  int gpu = 0;
  int size = 0;
  int rank = 0;
  std::atomic<ncclResult_t> state = ncclInProgress;
  std::atomic<bool> broken = false;
  std::atomic<bool> hangs = false;
  std::atomic<bool> outlasts_abort = false;
  std::atomic<bool> aborted = false;
  std::atomic<bool> released = false;
  std::atomic<int> queued_kernels = 0;
  /// One for the kernels, and one for the hosts.
  std::optional<Mesh> mesh;
  std::optional<Mesh> bootstrap;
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
  std::vector<ncclComm*> aborted;
};

constexpr int kLazyConnectVersion = NCCL_VERSION(2, 22, 0);
constexpr int kGroupedAbortVersion = NCCL_VERSION(2, 22, 0);
constexpr int kThreadPerLaunchVersion = NCCL_VERSION(2, 23, 4);

thread_local Group group;
thread_local bool has_communicator = false;
std::mutex links_mutex;
std::set<Link*> links;
NcclTraits chosen_traits;

NcclTraits current_traits() {
  const std::scoped_lock lock(links_mutex);
  NcclTraits traits = chosen_traits;
  if (traits.version == 0) traits.version = NCCL_VERSION_CODE;
  if (const char* time = std::getenv("EMULATED_NCCL_TEARDOWN_MS"))
    traits.teardown = std::chrono::milliseconds(std::stoi(time));
  return traits;
}

template <class Condition>
void sleep_while(const Condition& condition) {
  while (condition()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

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
  const auto gives_up = [&] { return link.aborted || link.released; };
  sleep_while([&] { return link.outlasts_abort || ((link.broken || link.hangs) && !gives_up()); });
  try {
    if (!gives_up()) run_calls(link, calls);
  } catch (const Mesh::Aborted&) {
  }
  --link.queued_kernels;
}

ncclResult_t connect(Link& link, const std::string& name, const std::string& host) {
  link.bootstrap.emplace(name + ".hosts", link.size, link.rank, link.aborted);
  const auto places = link.mesh.emplace(name, link.size, link.rank, link.aborted)
                          .share(host + "/" + std::to_string(link.gpu));
  return std::set(places.begin(), places.end()).size() == places.size() ? ncclSuccess : ncclInvalidUsage;
}

bool is_home_thread() {
  std::array<char, 16> name{};
  pthread_getname_np(pthread_self(), name.data(), name.size());
  return std::string_view(name.data()) == "hvd-nccl";
}

}  // namespace

[[gnu::weak]] int callers_gpu() { return current_gpu(); }

[[gnu::weak]] CUstream_st& callers_stream(CUstream stream) {
  require(stream_of(stream).priority == kHighestPriority, "NCCL runs on a stream of the highest priority");
  return *stream;
}

void set_nccl_traits(NcclTraits traits) {
  const std::scoped_lock lock(links_mutex);
  chosen_traits = std::move(traits);
}

void hang_nccl(int gpu, bool outlasts_abort) {
  const std::scoped_lock lock(links_mutex);
  for (Link* link : links) {
    if (link->gpu != gpu) continue;
    link->outlasts_abort = outlasts_abort;
    link->hangs = true;
  }
}

void break_nccl(int gpu) {
  const std::scoped_lock lock(links_mutex);
  for (Link* link : links) {
    if (link->gpu == gpu) link->broken = true;
  }
}

}  // namespace hvd::emulator

using namespace hvd::emulator;

struct ncclComm {
  ncclComm(const ncclUniqueId& id, bool is_blocking) : is_blocking(is_blocking) {
    const std::scoped_lock lock(links_mutex);
    link->id = id.internal;
    link->gpu = callers_gpu();
    require(is_blocking || !std::exchange(has_communicator, true),
            "a thread serves one non-blocking communicator");
    links.insert(link.get());
  }
  ~ncclComm() {
    if (job.valid()) job.wait();
    require(running_calls == 0, "a communicator is freed only when no thread is in a call on it");
    const std::scoped_lock lock(links_mutex);
    links.erase(link.get());
  }

  ncclResult_t run(const std::function<ncclResult_t()>& work) {
    ++running_calls;
    ncclResult_t result = ncclInternalError;
    try {
      result = work();
    } catch (const Mesh::Aborted&) {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));  // NCCL still uses it on the way out.
    }
    --running_calls;
    return result;
  }

  /// A non-blocking communicator does the work later, and on a new thread.
  ncclResult_t run_or_defer(std::function<ncclResult_t()> work) {
    if (is_blocking) return run(work);
    require(home == std::this_thread::get_id(), "calls that end in the background come from one thread");
    link->state = ncclInProgress;
    job = std::async(std::launch::async, [this, work = std::move(work)] {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
      link->state = run(work);
    });
    return ncclInProgress;
  }

  void require_ready() const {
    require(link->aborted || link->state == ncclSuccess, "a call waits until the last one has settled");
  }

  /// Those of `calls` that must first connect: a first send to a peer or receive from it, and in newer
  /// versions the first use of an algorithm, which NCCL picks by the size.
  std::vector<Call> take_unconnected(std::vector<Call> calls) {
    std::erase_if(calls, [this](const Call& call) {
      if (call.verb >= Verb::kSend) return !connected.emplace(int(call.verb), call.other).second;
      return traits.version < kLazyConnectVersion ||
             !connected.emplace(int(Verb::kAllReduce), call.size() < 65536).second;
    });
    return calls;
  }

  /// Blocks until the peers' hosts have come to the same point.
  void connect_for(const std::vector<Call>& calls) const {
    if (traits.before_connecting) traits.before_connecting(link->gpu);
    Mesh::Messages peers(link->size);
    for (const Call& call : calls) {
      if (call.verb >= Verb::kSend) {
        peers.at(call.other).emplace();
      } else {
        std::ranges::fill(peers, "");
      }
    }
    link->bootstrap->exchange(Mesh::Messages(peers), peers);
  }

  ncclResult_t launch(const Group& ended) {
    const std::vector<Call> unconnected = take_unconnected(ended.calls);
    const auto work = [this, ended, unconnected] {
      if (!unconnected.empty()) connect_for(unconnected);
      sleep_while([this] {
        return link->queued_kernels >= traits.queue_depth && (!link->aborted || link->outlasts_abort);
      });
      if (link->aborted) throw Mesh::Aborted();
      ++link->queued_kernels;
      ended.stream->enqueue([link = link, calls = ended.calls] { run_kernel(*link, calls); });
      return ncclSuccess;
    };
    if (is_home_thread()) trace(link->gpu, "hand-off");
    if (is_blocking || (unconnected.empty() && traits.version < kThreadPerLaunchVersion)) return run(work);
    trace(link->gpu, "NCCL starts a thread");
    return run_or_defer(work);
  }

  const bool is_blocking;
  const NcclTraits traits = current_traits();
  std::shared_ptr<Link> link = std::make_shared<Link>();
  std::thread::id home = std::this_thread::get_id();
  std::set<std::pair<int, int>> connected;
  std::atomic<int> running_calls = 0;
  std::future<void> job;
};

namespace {

ncclResult_t add(const char* name, const Call& call, ncclComm* comm, cudaStream_t stream) {
  comm->require_ready();
  require(group.comm == nullptr || group.comm == comm, "a group has one communicator");
  require(call.count > 0 && (call.verb < Verb::kSend || call.other != comm->link->rank), "no call is idle");
  trace(comm->link->gpu, name + (" " + std::to_string(call.size())));
  ncclGroupStart();
  group.comm = comm;
  group.stream = &callers_stream(stream);
  group.calls.push_back(call);
  return ncclGroupEnd();
}

void free_aborted(ncclComm* comm) {
  // NCCL waits for the GPU before it frees anything.
  sleep_while([&link = *comm->link] { return link.outlasts_abort && link.queued_kernels > 0; });
  delete comm;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

ncclResult_t ncclGetVersion(int* version) {
  *version = current_traits().version;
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
  require(config.magic == 0xcafebeef && config.version >= NCCL_VERSION(2, 14, 0),
          "a configuration is initialised");
  const char* forced = std::getenv("NCCL_COMM_BLOCKING");
  auto* made = new ncclComm(id, (forced != nullptr ? std::stoi(forced) : config.blocking) != 0);
  Link& link = *made->link;
  link.size = size;
  link.rank = rank;
  __atomic_store_n(comm, made, __ATOMIC_RELEASE);  // Before it blocks, as in NCCL.
  trace(link.gpu, "ncclCommInitRankConfig");
  utsname machine{};
  uname(&machine);
  const char* host = std::getenv("NCCL_HOSTID");
  const ncclResult_t result =
      made->run_or_defer([made, id, host = std::string(host != nullptr ? host : machine.nodename)] {
        if (made->traits.before_connecting) made->traits.before_connecting(made->link->gpu);
        return connect(*made->link, id.internal, host);
      });
  if (made->is_blocking) link.state = result;
  return result;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  *state = comm->link->broken ? ncclSystemError : comm->link->state.load();
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm* const comm, int* count) {
  *count = comm->link->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm* const comm, int* rank) {
  *rank = comm->link->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  comm->require_ready();
  require(comm->link->queued_kernels == 0, "a communicator is closed only when its kernels have run");
  // Newer versions wait for the other ranks here.
  return comm->run_or_defer([&link = *comm->link] {
    link.bootstrap->share("finalize");
    return ncclSuccess;
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  comm->require_ready();
  std::this_thread::sleep_for(comm->traits.teardown);
  trace(comm->link->gpu, "ncclCommDestroy");
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  require(comm->is_blocking || comm->home == std::this_thread::get_id(),
          "a non-blocking communicator is aborted on the thread that holds its unfinished call");
  trace(comm->link->gpu, "ncclCommAbort");
  comm->link->aborted = true;
  if (comm->traits.abort_releases_peers) {
    const std::scoped_lock lock(links_mutex);
    for (Link* link : links) link->released = link->released || link->id == comm->link->id;
  }
  ncclGroupStart();
  if (comm->traits.version >= kGroupedAbortVersion) {
    group.aborted.push_back(comm);
  } else {
    free_aborted(comm);
  }
  return ncclGroupEnd();
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  require(group.depth > 0, "a group ends only after it has started");
  if (--group.depth > 0) return ncclSuccess;
  const Group ended = std::exchange(group, {});
  for (ncclComm* comm : ended.aborted) free_aborted(comm);
  return ended.comm == nullptr ? ncclSuccess : ended.comm->launch(ended);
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
