#include "core/negotiation/validation.h"

#include <algorithm>
#include <functional>

namespace hvd::core {
namespace {

constexpr std::string_view kSameModel =
    "Check that every rank builds the same model and makes the same calls.";
constexpr std::string_view kSameArguments = "Pass the same value on every rank.";

struct Field {
  std::string subject;
  /// Horovod's words for this error, which programs and people search for.
  std::string fragment;
  std::string_view advice;
  std::function<std::string(const Request&)> describe;
};

std::string describe_shape(const Shape& shape) {
  std::vector<std::string> sizes;
  for (const int64_t size : shape) sizes.push_back(size == kAnyRows ? "*" : cat(size));
  return bracketed(sizes);
}

/// A field is looked at only if those before it agree, so indices are valid on every rank.
std::vector<Field> fields_of(const Request& first) {
  std::vector<Field> fields = {
      {"the kind of operation", "Mismatched operations",
       "Unnamed calls match by their order: make the same calls on every rank, or name them.",
       [](const Request& r) { return std::string(name_of(r.kind)); }},
      {"the number of tensors", "", kSameModel, [](const Request& r) { return cat(r.tensors.size()); }},
      {"the op", "Mismatched reduction operation", kSameArguments,
       [](const Request& r) { return std::string(name_of(r.op)); }},
      {"the scale factors", "Mismatched prescale and/or postscale factors", kSameArguments,
       [](const Request& r) { return cat("prescale ", r.prescale, ", postscale ", r.postscale); }},
      {first.kind == Kind::kBroadcast ? "the root" : "the process set",
       first.kind == Kind::kBroadcast ? "Mismatched BROADCAST root ranks" : "", kSameArguments,
       [](const Request& r) { return cat(r.target); }},
      {"the compression", "", kSameArguments,
       [](const Request& r) { return std::string(name_of(r.compression)); }},
      {"the members", "", kSameArguments, [](const Request& r) { return r.members.to_string(); }},
      {"who made the request", "", "Names that start with 'hvdcpp.' are reserved.",
       [](const Request& r) { return cat("fusable ", r.fusable, ", joinable ", r.joinable); }},
  };
  for (size_t i = 0; i < first.tensors.size(); ++i) {
    const std::string which = first.tensors.size() == 1 ? "" : cat(" of tensor ", i);
    fields.push_back({"the dtype" + which, "Mismatched data types", kSameModel,
                      [i](const Request& r) { return std::string(name_of(r.tensors[i].dtype)); }});
    fields.push_back({"the shape" + which,
                      cat("Mismatched ", upper_case(name_of(first.kind)), " tensor shapes"), kSameModel,
                      [i](const Request& r) { return describe_shape(r.tensors[i].shape); }});
    fields.push_back({"the device" + which, "Mismatched CPU/GPU device selection", kSameModel,
                      [i](const Request& r) { return std::string(name_of(r.tensors[i].device)); }});
  }
  for (size_t i = 0; i < first.terms.size(); ++i) {
    fields.push_back({first.terms[i].subject, "", "Make it the same on every rank.",
                      [i](const Request& r) { return i < r.terms.size() ? r.terms[i].value : "nothing"; }});
  }
  return fields;
}

/// One aligned line for each different answer; empty if there is only one.
std::string who_said_what(std::span<const Announcement> variants, const Field& field) {
  struct Answer {
    std::string value;
    RankSet ranks;
  };
  std::vector<Answer> answers;
  for (const Announcement& variant : variants) {
    std::string value = field.describe(*variant.key.request);
    auto same = std::ranges::find(answers, value, &Answer::value);
    if (same == answers.end()) same = answers.insert(same, {std::move(value), {}});
    same->ranks.add(variant.ranks);
  }
  if (answers.size() == 1) return "";
  std::ranges::sort(answers, {}, [](const Answer& answer) { return answer.ranks.first(); });
  size_t width = 0;
  for (const Answer& answer : answers) width = std::max(width, answer.ranks.to_string().size());
  std::string lines;
  for (const Answer& answer : answers) {
    const std::string who = answer.ranks.to_string();
    lines += cat("  ", who, ":", std::string(width - who.size() + 1, ' '), answer.value, "\n");
  }
  return lines;
}

}  // namespace

std::string find_mismatch(std::span<const Announcement> variants) {
  // The longest list of terms names them all; the lowest rank breaks a tie, so the text is the same in every
  // run.
  const Announcement& reference = *std::ranges::max_element(variants, {}, [](const Announcement& variant) {
    return std::pair(variant.key.request->terms.size(), -variant.ranks.first());
  });
  for (const Field& field : fields_of(*reference.key.request)) {
    const std::string lines = who_said_what(variants, field);
    if (lines.empty()) continue;
    return cat(reference.key.label(), ": ranks disagree on ", field.subject,
               field.fragment.empty() ? "" : cat(" (", field.fragment, ")"), ".\n", lines, field.advice);
  }
  return "";
}

}  // namespace hvd::core
