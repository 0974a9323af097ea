#pragma once

#include <torch/optim/optimizer.h>

#include <cmath>
#include <unordered_map>
#include <unordered_set>

#include "hvdcpp/torch/detail/backward.h"
#include "hvdcpp/torch/detail/gradients.h"

/// Keeps optimizers connected to reducers while their parameters change.
namespace hvd::detail {

/// A reducer for one fixed list of parameters.
struct Connection {
  Connection(const SharedSession& session, const Tensors& parameters, const DistributedOptions& options)
      : gradients(session, parameters, options) {}

  void tell(c_abi::Event event, size_t value = 0) const {
    check(c_abi::hvdcpp_tell_reducer(reducer.get(), event, value));
  }

  Gradients gradients;
  std::unique_ptr<c_abi::Reducer, FreeWith<c_abi::hvdcpp_free_reducer>> reducer;
  /// This reducer, then those that reduce parameters which this optimizer shares with newer ones.
  std::vector<c_abi::Reducer*> reducers;
};

/// Sends each parameter's reports to the one reducer that owns it. A runtime has one; take its lock first.
class Switchboard : public std::enable_shared_from_this<Switchboard> {
 public:
  explicit Switchboard(const SharedSession& session) : passes_(std::make_shared<Passes>(session)) {}

  Passes& passes() { return *passes_; }

  /// `follow` is called between passes, for as long as it lives.
  void add_follower(const std::shared_ptr<Action>& follow) {
    std::erase_if(followers_, [](const auto& follower) { return follower.expired(); });
    followers_.push_back(follow);
  }

  /// All optimizers connect anew in one order, whichever of them a rank comes for.
  void follow_all() {
    passes_->abandon_if_over();
    if (passes_->is_under_way()) return;
    for (const auto& follower : followers_) {
      if (const auto follow = follower.lock()) (*follow)();
    }
  }

  /// Either may be null.
  void replace(Connection* old, Connection* successor) {
    std::erase(connections_, old);
    if (successor != nullptr) connections_.insert(connections_.begin(), successor);
    assign_owners();
  }

  bool is_hooked(const at::Tensor& parameter) const {
    const auto line = lines_.find(parameter.unsafeGetTensorImpl());
    return line != lines_.end() && line->second.hooks->is_attached();
  }

 private:
  struct Line {
    Connection* owner = nullptr;
    size_t index = 0;
    std::unique_ptr<ParameterHooks> hooks{};
  };

  /// A parameter that several optimizers hold is reduced once: by the one that was connected last.
  void assign_owners() {
    auto earlier = std::exchange(lines_, {});
    for (Connection* connection : connections_) {
      Connection& self = *connection;
      self.reducers = {self.reducer.get()};
      for (size_t index = 0; index < self.gradients.parameters().size(); ++index) {
        Gradients::Parameter& parameter = self.gradients.parameters()[index];
        const c10::TensorImpl* key = parameter.tensor.unsafeGetTensorImpl();
        Line& line = lines_.try_emplace(key, Line{&self, index}).first->second;
        parameter.is_owned = line.owner == &self;
        if (parameter.is_owned) line.hooks = hooks_for(parameter.tensor, std::move(earlier[key].hooks));
        c_abi::Reducer* owner = line.owner->reducer.get();
        if (std::find(self.reducers.begin(), self.reducers.end(), owner) == self.reducers.end()) {
          self.reducers.push_back(owner);
        }
      }
    }
  }

  std::unique_ptr<ParameterHooks> hooks_for(const at::Tensor& parameter,
                                            std::unique_ptr<ParameterHooks> earlier) {
    if (earlier && earlier->is_attached()) return earlier;
    const auto reporting = [&](c_abi::Event event) {
      return [board = weak_from_this(), key = parameter.unsafeGetTensorImpl(), event] {
        if (const auto self = board.lock()) self->report(key, event);
      };
    };
    return std::make_unique<ParameterHooks>(parameter, reporting(c_abi::Event::kAccumulating),
                                            reporting(c_abi::Event::kAccumulated));
  }

  void report(const c10::TensorImpl* key, c_abi::Event event) {
    const auto lock = passes_->lock();
    // An optimizer's add_param_group is not virtual, so this may be the first chance to notice it.
    if (!passes_->is_under_way()) follow_all();
    passes_->watch();
    const auto entry = lines_.find(key);
    if (entry == lines_.end()) return;
    const Line& line = entry->second;
    line.owner->gradients.parameters()[line.index].is_final = line.hooks->runs_last();
    line.owner->tell(event, line.index);
  }

  const std::shared_ptr<Passes> passes_;
  std::vector<std::weak_ptr<Action>> followers_;
  /// The newest first.
  std::vector<Connection*> connections_;
  std::unordered_map<const c10::TensorImpl*, Line> lines_;
};

inline void check_options(const DistributedOptions& options) {
  const auto refuse = [](const auto&... reason) {
    throw InvalidArgumentError(c10::str("DistributedOptimizer: ", reason...));
  };
  const double predivide = options.gradient_predivide_factor;
  if (options.backward_passes_per_step < 1) {
    refuse("backward_passes_per_step is ", options.backward_passes_per_step, ". Pass 1 or more.");
  }
  if (!(predivide > 0) || std::isinf(predivide)) {
    refuse("gradient_predivide_factor is ", predivide, ". Pass a number above 0.");
  }
  if (predivide != 1 && options.op != Op::kAverage) {
    refuse("gradient_predivide_factor works only with Op::kAverage. Leave it at 1.");
  }
  if (options.compression < Compression::kNone || options.compression > Compression::kBFloat16) {
    refuse("the compression is no hvd::Compression. Use one of its enumerators.");
  }
  if (options.op == Op::kAdasum) {
    throw UnsupportedError("DistributedOptimizer: Adasum is available in Python only. Use Op::kAverage.");
  }
}

/// The reduction of one optimizer's gradients. On a rank that trains alone, it does nothing.
class Reduction {
 public:
  using Closure = torch::optim::Optimizer::LossClosure;

  Reduction(Runtime& runtime, const torch::optim::Optimizer& optimizer, const std::type_info& kind,
            DistributedOptions options)
      : session_(torch_session(runtime)),
        board_(session_->adapter_state<Switchboard>()),
        optimizer_(optimizer),
        kind_(c10::demangle(kind.name())),
        options_(std::move(options)),
        set_(session_->id_of(options_.process_set)),
        is_alone_(session_->size_in(options_.process_set) == 1 ||
                  (options_.process_set && !options_.process_set->included())) {
    check_options(options_);
    if (is_alone_) return;
    const auto lock = board_->passes().lock();
    board_->follow_all();
    connect();
    board_->add_follower(follow_);
  }
  Reduction(const Reduction&) = delete;
  Reduction& operator=(const Reduction&) = delete;

  ~Reduction() {  // NOLINT(bugprone-exception-escape): better to end than to leave hooks that dangle.
    const auto lock = board_->passes().lock();
    follow_.reset();
    board_->replace(connection_.get(), nullptr);
    connection_.reset();
  }

  /// Connects anew if the parameters have changed. All members then do so together.
  void follow() {
    const auto lock = board_->passes().lock();
    board_->follow_all();
  }

  /// Returns the earlier value.
  bool set_syncing(bool is_syncing) noexcept {
    const auto lock = board_->passes().lock();
    if (connection_)
      ignore(c_abi::hvdcpp_tell_reducer(connection_->reducer.get(), c_abi::Event::kSyncing, is_syncing));
    return std::exchange(is_syncing_, is_syncing);
  }

  void on_zero_grad() {
    follow();
    tell(c_abi::Event::kCleared);
  }
  void on_load() { tell(c_abi::Event::kLoaded); }
  void synchronize() { complete(/*is_step=*/false); }

  /// Calls `plain_step` with gradients that are the same on all members.
  at::Tensor step(const std::function<at::Tensor(Closure)>& plain_step, Closure closure) {
    if (is_alone_) return plain_step(std::move(closure));
    const auto reducing_closure = [&] {
      const at::Tensor loss = closure();
      complete(/*is_step=*/true);
      return reduce_loss(loss);
    };
    if (!closure) complete(/*is_step=*/true);
    at::Tensor loss = plain_step(closure ? Closure(reducing_closure) : nullptr);
    const auto lock = board_->passes().lock();
    connection_->gradients.after_step();
    return loss;
  }

 private:
  static bool can_have_gradient(const at::Tensor& parameter) {
    return parameter.is_floating_point() || parameter.is_complex();
  }

  bool is_current() const {
    size_t count = 0;
    for (const auto& group : optimizer_.param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        if (count == held_.size() || !held_[count++].is_same(parameter)) return false;
        if (can_have_gradient(parameter) && !board_->is_hooked(parameter)) return false;
      }
    }
    return count == held_.size();
  }

  struct Listing {
    Tensors held;
    /// Those that can have a gradient, each once.
    Tensors parameters;
    std::vector<std::string> names;
  };

  Listing list_parameters() const {
    std::unordered_map<const c10::TensorImpl*, std::string> names;
    for (const auto& item : options_.named_parameters) names.emplace(item->unsafeGetTensorImpl(), item.key());
    std::unordered_set<const c10::TensorImpl*> seen;
    Listing listing;
    const auto& groups = optimizer_.param_groups();
    for (size_t group = 0; group < groups.size(); ++group) {
      for (size_t index = 0; index < groups[group].params().size(); ++index) {
        const at::Tensor& parameter = listing.held.emplace_back(groups[group].params()[index]);
        const c10::TensorImpl* key = parameter.unsafeGetTensorImpl();
        if (!can_have_gradient(parameter) || !seen.insert(key).second) continue;
        listing.parameters.push_back(parameter);
        listing.names.push_back(names.contains(key) ? names[key]
                                                    : c10::str("group.", group, ".parameter.", index));
      }
    }
    return listing;
  }

  Terms terms_for(const Listing& listing) const {
    constexpr const char* kCompressions[] = {"none", "float16", "bfloat16"};
    Terms terms;
    terms.add("the optimizer's class", kind_);
    terms.add("compression", kCompressions[static_cast<size_t>(options_.compression)]);
    terms.add("backward_passes_per_step", std::to_string(options_.backward_passes_per_step));
    terms.add("sparse_as_dense", options_.sparse_as_dense ? "true" : "false");
    for (size_t i = 0; i < listing.parameters.size(); ++i) {
      const at::Tensor& parameter = listing.parameters[i];
      terms.add(c10::str("parameter ", i),
                c10::str("'", listing.names[i], "' ", outline(parameter), " on ", parameter.device().type()));
    }
    return terms;
  }

  std::vector<c_abi::Parameter> describe_parameters(const Listing& listing) const {
    std::unordered_map<const c10::TensorImpl*, int64_t> positions;
    for (size_t i = 0; connection_ && i < connection_->gradients.parameters().size(); ++i) {
      positions.emplace(connection_->gradients.parameters()[i].tensor.unsafeGetTensorImpl(), i);
    }
    std::vector<c_abi::Parameter> described;
    for (size_t i = 0; i < listing.parameters.size(); ++i) {
      const at::Tensor& parameter = listing.parameters[i];
      const auto previous = positions.find(parameter.unsafeGetTensorImpl());
      described.push_back({.name = list_of(listing.names[i]),
                           .bytes = static_cast<size_t>(parameter.numel() * parameter.element_size()),
                           .previous = previous == positions.end() ? -1 : previous->second});
    }
    return described;
  }

  void connect() {
    Listing listing = list_parameters();
    auto successor = std::make_unique<Connection>(session_, listing.parameters, options_);
    const Terms words = terms_for(listing);
    const std::vector<c_abi::Term> terms = words.describe();
    const std::vector<c_abi::Parameter> parameters = describe_parameters(listing);
    const c_abi::Gradients callbacks = successor->gradients.callbacks();
    const c_abi::Reduction reduction{.set = set_,
                                     .op = options_.op,
                                     .predivide = options_.gradient_predivide_factor,
                                     .compression = options_.compression,
                                     .passes_per_step = options_.backward_passes_per_step,
                                     .parameters = list_of(parameters),
                                     .terms = list_of(terms),
                                     .gradients = &callbacks,
                                     .predecessor = connection_ ? connection_->reducer.get() : nullptr};
    c_abi::Reducer* reducer = nullptr;
    check(c_abi::hvdcpp_add_reducer(session_->runtime(), &reduction, &reducer));
    successor->reducer.reset(reducer);
    successor->tell(c_abi::Event::kSyncing, is_syncing_);
    board_->replace(connection_.get(), successor.get());
    connection_ = std::move(successor);
    held_ = std::move(listing.held);
  }

  void tell(c_abi::Event event) {
    const auto lock = board_->passes().lock();
    if (connection_) connection_->tell(event);
  }

  void complete(bool is_step) {
    if (is_alone_) return;
    const auto lock = board_->passes().lock();
    board_->follow_all();
    check(c_abi::hvdcpp_synchronize_reducers(list_of(connection_->reducers), is_step));
  }

  /// A line search must branch alike on all ranks. One whose closure gives no number adds zero.
  at::Tensor reduce_loss(const at::Tensor& loss) {
    const bool is_number = loss.defined() && loss.numel() == 1;
    const at::Device device = held_.empty() ? at::kCPU : held_[0].device();
    const at::Tensor value = at::empty({1}, at::dtype(at::kDouble).device(device)).zero_();
    if (is_number) value.copy_(loss.detach().reshape({1}));
    const ReduceOptions how{.op = options_.op, .name = "hvdcpp.loss", .process_set = options_.process_set};
    start_in_place<at::Tensor>(session_, Call(c_abi::Kind::kAllreduce, how).blocking(), {value}).wait();
    if (!is_number) return loss;
    at::Tensor reduced = loss.clone();  // Keeps the graph, for an optimizer that calls backward itself.
    reduced.detach().copy_(value.reshape(loss.sizes()));
    return reduced;
  }

  const SharedSession session_;
  const std::shared_ptr<Switchboard> board_;
  const torch::optim::Optimizer& optimizer_;
  const std::string kind_;
  const DistributedOptions options_;
  const int set_;
  const bool is_alone_;
  bool is_syncing_ = true;
  Tensors held_;
  std::unique_ptr<Connection> connection_;
  std::shared_ptr<Action> follow_ = std::make_shared<Action>([this] {
    if (!is_current()) connect();
  });
};

}  // namespace hvd::detail
