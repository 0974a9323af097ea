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

bool has_counts(const Announcement& variant) {
  return std::ranges::any_of(variant.key.request->tensors,
                             [](const TensorSpec& spec) { return !spec.counts.empty(); });
}

void add_tensor_fields(const Request& first, bool compares_shapes, std::string_view advice,
                       std::vector<Field>& fields) {
  for (size_t i = 0; i < first.tensors.size(); ++i) {
    const std::string which = first.tensors.size() == 1 ? "" : cat(" of tensor ", i);
    fields.push_back({"the dtype" + which, "Mismatched data types", advice,
                      [i](const Request& r) { return std::string(name_of(r.tensors[i].dtype)); }});
    if (compares_shapes) {
      fields.push_back({(first.flat ? "the number of elements" : "the shape") + which,
                        cat("Mismatched ", upper_case(name_of(first.kind)), " tensor shapes"), advice,
                        [i](const Request& r) { return describe_shape(r.tensors[i].shape); }});
    }
    fields.push_back({"the device" + which, "Mismatched CPU/GPU device selection", advice,
                      [i](const Request& r) { return std::string(name_of(r.tensors[i].device)); }});
  }
}

/// A field is looked at only if those before it agree, so indices are valid on every rank.
std::vector<Field> fields_of(const Request& first, bool compares_shapes) {
  std::vector<Field> fields = {
      {"the kind of operation", "Mismatched operations",
       first.flat ? "Make the same calls on every rank of the group, in the same order."
                  : "Unnamed calls match by their order: make the same calls on every rank, or name them.",
       [](const Request& r) { return std::string(name_of(r.kind)); }},
      {"the number of tensors", "", kSameModel, [](const Request& r) { return cat(r.tensors.size()); }},
      {"the op", "Mismatched reduction operation", kSameArguments,
       [](const Request& r) { return std::string(name_of(r.op)); }},
      {"the scale factors", "Mismatched prescale and/or postscale factors", kSameArguments,
       [](const Request& r) { return cat("prescale ", r.prescale, ", postscale ", r.postscale); }},
      {has_root(first.kind) ? "the root" : "the process set",
       first.kind == Kind::kBroadcast ? "Mismatched BROADCAST root ranks" : "", kSameArguments,
       [](const Request& r) { return cat(r.target); }},
      {"the compression", "", kSameArguments,
       [](const Request& r) { return std::string(name_of(r.compression)); }},
      {"who made the request", "", "Names that start with 'hvdcpp.' are reserved.",
       [](const Request& r) {
         return cat("fusable ", r.fusable, ", joinable ", r.joinable, ", flat ", r.flat);
       }},
      {"the members", "", kSameArguments, [](const Request& r) { return r.members.to_string(); }},
      {"the order of the members", "", kSameArguments, [](const Request& r) { return bracketed(r.order); }},
  };
  add_tensor_fields(first, compares_shapes, kSameModel, fields);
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

std::string first_difference(std::span<const Announcement> variants, std::span<const Field> fields,
                             const Key& key) {
  for (const Field& field : fields) {
    const std::string lines = who_said_what(variants, field);
    if (lines.empty()) continue;
    return cat(key.label(), ": ranks disagree on ", field.subject,
               field.fragment.empty() ? "" : cat(" (", field.fragment, ")"), ".\n", lines, field.advice);
  }
  return "";
}

}  // namespace

std::string find_mismatch(std::span<const Announcement> variants) {
  // The longest list of terms names them all; the lowest rank breaks a tie, so the text is the same in every
  // run.
  const Announcement& reference = *std::ranges::max_element(variants, {}, [](const Announcement& variant) {
    return std::pair(variant.key.request->terms.size(), -variant.ranks.first());
  });
  const bool compares_shapes = std::ranges::none_of(variants, has_counts);
  return first_difference(variants, fields_of(*reference.key.request, compares_shapes), reference.key);
}

std::string find_message_mismatch(const Announcement& send, const Announcement& receive) {
  if (send.key.request->tensors == receive.key.request->tensors) return "";
  std::vector<Field> fields;
  add_tensor_fields(*send.key.request, /*compares_shapes=*/true,
                    "Receive into a tensor like the one that is sent. Messages with one tag match in order.",
                    fields);
  return first_difference(std::vector{send, receive}, fields, send.key);
}

std::string find_count_mismatch(std::span<const Announcement> variants, const ProcessSet& set) {
  if (std::ranges::none_of(variants, has_counts)) return "";
  const std::vector<int> ranks = set.is_group() ? set.order : set.members.to_vector();
  const size_t size = ranks.size();
  std::vector<const Request*> requests;
  for (const int rank : ranks) {
    const auto own = std::ranges::find_if(variants, [&](const auto& v) { return v.ranks.contains(rank); });
    wire::Reader::require(own != variants.end());
    requests.push_back(own->key.request.get());
  }
  const Request& first = *requests[0];
  for (size_t tensor = 0; tensor < first.tensors.size(); ++tensor) {
    const auto count = [&](size_t from, size_t to, bool as_sender) {
      const TensorSpec& spec = requests[as_sender ? from : to]->tensors[tensor];
      if (spec.counts.size() == 2 * size) return spec.counts[as_sender ? to : size + from];
      return carries(first.kind, ranks[from], ranks[to], first.target) ? ops::element_count(spec.shape) : 0;
    };
    for (size_t from = 0; from < size; ++from) {
      for (size_t to = 0; to < size; ++to) {
        if (count(from, to, true) == count(from, to, false)) continue;
        return cat(variants[0].key.label(), ": ranks disagree on the number of elements. Rank ", ranks[from],
                   " sends ", count(from, to, true), " to rank ", ranks[to], ", which expects ",
                   count(from, to, false), ". Give each part of the output the size of what is sent to it.");
      }
    }
  }
  return "";
}

std::string describe_lack_of_memory(const Key& key, const RankSet& ranks) {
  // Libraries that retry with a smaller batch look for the first sentence.
  return cat(key.label(), ": CUDA out of memory. There is no room for the result on ", ranks.to_string(),
             ". Nothing was sent, and every member gets this error, so the job can go on. Free some of the "
             "GPU's memory, or send smaller tensors.");
}

}  // namespace hvd::core
