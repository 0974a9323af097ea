#pragma once

#include <string>
#include <utility>
#include <vector>

#include "core/negotiation/request.h"

namespace hvd::test {

inline core::Request allreduce(std::string name, int set = core::kGlobalSet, ops::Shape shape = {4}) {
  core::Request request{.set = set, .name = std::move(name), .joinable = true};
  request.tensors.push_back({.shape = std::move(shape)});
  return request;
}

inline core::Request message(core::Kind kind, int peer, int tag = 0) {
  return {.kind = kind, .tensors = {{.shape = {4}}}, .target = peer, .tag = tag};
}

inline core::Request new_group(const std::vector<int>& order) {
  return {.kind = core::Kind::kAddGroup, .name = "g", .members = core::RankSet(order), .order = order};
}

inline core::Key key_of(const core::Request& request, uint64_t serial = 0) {
  return {std::make_shared<const core::Request>(request), serial};
}

inline std::vector<std::string> names(const core::Batch& batch) {
  std::vector<std::string> found;
  for (const core::Decision& decision : batch) found.push_back(decision.key.request->name);
  return found;
}

}  // namespace hvd::test
