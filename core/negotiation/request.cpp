#include "core/negotiation/request.h"

#include <array>

namespace hvd::core {

std::string_view name_of(Kind kind) {
  static constexpr auto kNames = std::to_array<std::string_view>({"allreduce",     "allgather",
                                                                  "broadcast",     "alltoall",
                                                                  "reducescatter", "reduce",
                                                                  "gather",        "scatter",
                                                                  "barrier",       "send",
                                                                  "recv",          "barrier",
                                                                  "agreement",     "add_process_set",
                                                                  "new_group",     "remove_process_set",
                                                                  "join",          "remove_group",
                                                                  "shutdown",      "timeout",
                                                                  "deadlock"});
  return kNames.at(static_cast<size_t>(kind));
}

std::string_view name_of(ReduceOp op) {
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"Average", "Sum", "Adasum", "Min", "Max", "Product", "BitwiseAnd", "BitwiseOr", "BitwiseXor"});
  return kNames.at(static_cast<size_t>(op));
}

std::string_view name_of(Compression compression) {
  static constexpr auto kNames = std::to_array<std::string_view>({"none", "fp16", "bf16", "int8"});
  return kNames.at(static_cast<size_t>(compression));
}

std::string Key::label() const {
  std::string text(name_of(request->kind));
  if (request->kind == Kind::kAgreement) {
    text = request->name;
  } else if (is_point_to_point(request->kind)) {
    text += request->kind == Kind::kSend ? " to " : " from ";
    text += request->target == kAnySource ? "any rank" : cat("rank ", request->target);
    if (request->tag != 0) text += cat(" with tag ", request->tag);
  } else if (request->name == kControlRound) {
    text = "the gradient exchange of backward() or step()";
  } else if (!request->name.empty()) {
    text += cat(" '", request->name, "'");
  } else if (moves_tensors(request->kind)) {
    text += request->flat ? cat(" number ", serial + 1) : cat(" 'noname.", serial, "'");
  }
  if (request->flat) return cat(text, " in the group of ", request->members.to_string());
  return request->set == kGlobalSet ? text : cat(text, " on process set ", request->set);
}

void merge(Announcement announcement, std::vector<Announcement>& variants) {
  for (Announcement& variant : variants) {
    if (variant.key.request == announcement.key.request ||
        *variant.key.request == *announcement.key.request) {
      return variant.ranks.add(announcement.ranks);
    }
  }
  variants.push_back(std::move(announcement));
}

}  // namespace hvd::core
