#include "core/negotiation/tree_node.h"

#include <algorithm>
#include <utility>

#include "core/negotiation/validation.h"

namespace hvd::core {

TreeNode::TreeNode(TreePosition position, int size, size_t cache_capacity)
    : position_(std::move(position)), branch_{position_.rank}, sets_(size) {
  if (position_.parent < 0) {
    negotiator_.emplace(size);
  } else {
    links_.emplace(position_.parent, Link{Encoder(cache_capacity), {}});
  }
  for (const TreePosition::Child& child : position_.children) {
    branch_.add(child.branch);
    links_.emplace(child.rank, Link{Encoder(cache_capacity), {}});
  }
}

void TreeNode::announce(std::span<const Announcement> announcements) {
  for (const Announcement& announcement : announcements) collect(announcement);
}

void TreeNode::deliver(int peer, std::string_view text) {
  const auto link = links_.find(peer);
  wire::Reader::require(link != links_.end());
  if (peer == position_.parent) return pass_down(link->second.decoder.decode_decisions(text));
  for (Announcement& announcement : link->second.decoder.decode_announcements(text))
    collect(std::move(announcement));
}

void TreeNode::collect(Announcement announcement) {
  const Kind kind = announcement.key.request->kind;
  has_seen_messages_ = has_seen_messages_ || is_point_to_point(kind);
  if (negotiator_) return negotiator_->receive(std::move(announcement), fresh_);
  require_plausible(announcement, sets_.everyone().size());
  if (is_point_to_point(kind)) return upward_.push_back(std::move(announcement));
  if (kind < Kind::kJoin) return hold(std::move(announcement));
  // What the rank announced before its join() must reach the root first, or the root would count it as absent
  // from those requests.
  if (kind == Kind::kJoin) joined_.add(announcement.ranks);
  release_all();
  upward_.push_back(std::move(announcement));
}

void TreeNode::release_all() {
  std::erase_if(held_, [&](const auto& entry) { return !sets_.can_complete(*entry.first.request); });
  for (auto& [key, held] : held_) release(held);
  std::erase_if(held_, [&](const auto& entry) { return is_complete(entry.first, entry.second); });
}

void TreeNode::hold(Announcement announcement) {
  if (!sets_.can_complete(*announcement.key.request)) return;
  const auto entry = held_.try_emplace(announcement.key).first;
  Held& held = entry->second;
  held.seen.add(announcement.ranks);
  const int last = announcement.last;
  merge(std::move(announcement), held.unsent);
  for (Announcement& version : held.unsent) version.last = last;
  if (!is_complete(entry->first, held)) return;
  release(held);
  held_.erase(entry);
}

bool TreeNode::is_complete(const Key& key, const Held& held) const {
  // A departure ends every join() at the root before this node hears of it. So from then on the node cannot
  // know which ranks to wait for, and holds nothing back.
  if (sets_.departed_count() > 0) return true;
  // A new group may time out for some members and be made again, so there is no telling who has yet to come.
  if (key.request->kind == Kind::kAddGroup) return true;
  const RankSet missing = sets_.members_of(*key.request)->within(branch_).without(held.seen);
  return missing.empty() || (sets_.follows_join(*key.request) && missing.without(joined_).empty());
}

void TreeNode::release(Held& held) {
  std::ranges::move(held.unsent, std::back_inserter(upward_));
  held.unsent.clear();
}

void TreeNode::pass_down(Batch batch) {
  std::vector<bool> is_concerned(position_.children.size());
  for (const Decision& decision : batch) {
    require_plausible(decision, sets_.everyone().size());
    const Request& request = *decision.key.request;
    const RankSet pair = request.kind == Kind::kSend ? decision.pair() : RankSet();
    const RankSet* members = is_point_to_point(request.kind) ? &pair : sets_.members_of(request);
    for (size_t i = 0; members != nullptr && i < is_concerned.size(); ++i) {
      is_concerned[i] = is_concerned[i] || !members->within(position_.children[i].branch).empty();
    }
    // A node with no member in its branch would not hear of the group's removal.
    if (request.kind != Kind::kAddGroup || !request.members.within(branch_).empty()) sets_.apply(decision);
    if (request.kind == Kind::kJoin) joined_ = {};
    if (request.kind == Kind::kRemoveSet || cancels_requests(request.kind)) release_all();
  }
  for (size_t i = 0; i < is_concerned.size(); ++i) {
    const int child = position_.children[i].rank;
    if (is_concerned[i]) messages_.push_back({child, std::string(links_.at(child).encoder.encode(batch))});
  }
  decided_.push_back(std::move(batch));
}

std::vector<TreeNode::Message> TreeNode::take_messages() {
  if (!fresh_.empty()) pass_down(std::exchange(fresh_, {}));
  if (!upward_.empty()) {
    messages_.push_back({position_.parent, std::string(links_.at(position_.parent).encoder.encode(upward_))});
    upward_.clear();
  }
  return std::exchange(messages_, {});
}

bool TreeNode::receive(Batch& batch) {
  if (decided_.empty()) return false;
  batch = std::move(decided_.front());
  decided_.pop_front();
  return true;
}

}  // namespace hvd::core
