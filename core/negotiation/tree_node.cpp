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
  if (negotiator_) return negotiator_->receive(std::move(announcement), fresh_);
  require_plausible(announcement, sets_.find(kGlobalSet)->size());
  const Kind kind = announcement.key.request->kind;
  if (kind != Kind::kJoin && kind != Kind::kLeave && kind != Kind::kWaiting)
    return hold(std::move(announcement));
  // What the rank announced before its join() must reach the root first, or the root would count it as absent
  // from those requests.
  if (kind == Kind::kJoin) joined_.add(announcement.ranks);
  release_all();
  upward_.push_back(std::move(announcement));
}

void TreeNode::release_all() {
  std::erase_if(held_, [&](const auto& entry) { return !sets_.find_whole(entry.first.request->set); });
  for (auto& [key, held] : held_) release(held);
  std::erase_if(held_, [&](const auto& entry) { return is_complete(entry.first, entry.second); });
}

void TreeNode::hold(Announcement announcement) {
  if (sets_.find_whole(announcement.key.request->set) == nullptr) return;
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
  return sets_.find(key.request->set)->within(branch_).without(held.seen).without(joined_).empty();
}

void TreeNode::release(Held& held) {
  std::ranges::move(held.unsent, std::back_inserter(upward_));
  held.unsent.clear();
}

void TreeNode::pass_down(Batch batch) {
  std::vector<bool> is_concerned(position_.children.size());
  for (const Decision& decision : batch) {
    require_plausible(decision, sets_.find(kGlobalSet)->size());
    const Request& request = *decision.key.request;
    const RankSet* members = sets_.find(request.set);
    for (size_t i = 0; members != nullptr && i < is_concerned.size(); ++i) {
      is_concerned[i] = is_concerned[i] || !members->within(position_.children[i].branch).empty();
    }
    sets_.apply(decision);
    if (request.kind == Kind::kJoin) joined_ = {};
    if (request.kind == Kind::kRemoveSet || request.kind == Kind::kLeave) release_all();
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
