#include "ops/nccl/vote.h"

#include <map>

namespace hvd::ops::nccl {
namespace {

/// What one member says about itself.
struct MemberInfo {
  cuda::Uuid gpu{};
  /// A hash of NCCL_HOSTID. NCCL lets two ranks share a GPU if it takes them for different hosts.
  uint64_t host_id = 0;
  /// 0 without NCCL, and then `failure` says why.
  int version = 0;
  std::array<char, 228> failure{};
};

std::vector<MemberInfo> collect(const MemberInfo& own, Backend& host, int size) {
  std::vector<MemberInfo> infos(static_cast<size_t>(size));
  std::vector<Bytes> places;
  places.reserve(infos.size());
  for (MemberInfo& info : infos) places.push_back(std::as_writable_bytes(std::span(&info, 1)));
  host.allgather(std::as_bytes(std::span(&own, 1)), places);
  return infos;
}

std::string find_obstacle(const std::vector<MemberInfo>& infos, const std::vector<int>& ranks) {
  std::map<std::pair<cuda::Uuid, uint64_t>, int> owners;
  for (size_t member = 0; member < infos.size(); ++member) {
    const MemberInfo& info = infos[member];
    const int rank = ranks[member];
    if (info.version == 0) {
      return cat("rank ", rank, " cannot load NCCL (", info.failure.data(),
                 "). Install NCCL 2.17 or later, or set HVDCPP_NCCL_LIBRARY to its path.");
    }
    if (info.version != infos[0].version) {
      return cat("rank ", ranks[0], " has NCCL ", version_text(infos[0].version), " and rank ", rank, " has ",
                 version_text(info.version), ". Install the same version on every host.");
    }
    if (const auto [owner, is_first] = owners.try_emplace({info.gpu, info.host_id}, rank); !is_first) {
      return cat("ranks ", owner->second, " and ", rank,
                 " use the same GPU, which NCCL does not allow. Give each rank its own: pass the local "
                 "rank to your framework's set_device() before the model is moved.");
    }
  }
  return "";
}

}  // namespace

Verdict vote(const std::string& library, const cuda::Gpu& gpu, Backend& host, const RankSet& members,
             int rank) {
  MemberInfo own{.gpu = gpu.uuid(), .host_id = std::hash<std::string>()(environment("NCCL_HOSTID"))};
  std::optional<Api> api;
  try {
    own.version = api.emplace(library).version;
  } catch (const Error& error) {
    std::string_view(error.what()).copy(own.failure.data(), own.failure.size() - 1);
  }
  Verdict verdict{.obstacle = find_obstacle(collect(own, host, members.size()), members.to_vector())};
  if (!verdict.obstacle.empty()) return verdict;

  if (rank == members.first()) {
    const cuda::Gpu::Scope scope(gpu);
    if (const Result result = api->get_unique_id.call(&verdict.id); result != kSuccess) {
      fail(ErrorCode::kSystem, "ncclGetUniqueId failed (", api->get_error_string.call(result),
           "). Check NCCL_SOCKET_IFNAME, and run with NCCL_DEBUG=WARN to see more");
    }
  }
  auto* id = reinterpret_cast<std::byte*>(verdict.id.data());
  const Piece piece{id, id, verdict.id.size()};
  host.broadcast({&piece, 1}, 0);
  verdict.api = std::move(api);
  return verdict;
}

}  // namespace hvd::ops::nccl
