#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "core/engine/operation.h"

/// What a framework's adapter provides so that its optimizers can be made data-parallel.
namespace hvd::core {

/// Parameters, by their position in an optimizer's list.
using Indices = std::span<const size_t>;

/// Gradients that are lent to the runtime to be reduced in place. Their memory lives as long as the loan.
class Loan {
 public:
  virtual ~Loan() = default;

  virtual std::vector<Tensor> tensors() = 0;
  /// The tensors hold the result. Those that are copies, such as compressed ones, must be copied back.
  virtual void settle() = 0;
};

/// Access to the gradients and weights of a fixed list of parameters. The methods are called by one thread
/// at a time, and only from within a call that the adapter has made.
class Gradients {
 public:
  /// The form of a sparse gradient is its number of sparse dimensions.
  enum Form : int { kNone = -1, kDense = 0 };

  enum class Change : int32_t { kNone, kEdited, kCleared };

  virtual ~Gradients() = default;

  /// From now on, report the gradients of these parameters and of no others. When a parameter changes hands,
  /// its new owner is told first. The last call names no parameters.
  virtual void hook(Indices parameters) = 0;
  /// From now on, also call `before_accumulation` for these. That costs a second hook, so few need it.
  virtual void guard(Indices parameters) = 0;
  /// Whether nothing else, such as a later hook, will touch the gradient that is being reported.
  virtual bool is_final(size_t parameter) = 0;

  virtual std::vector<int> forms(Indices parameters) = 0;
  /// Makes each gradient dense first, and creates zeros where there is none. With `in_pass`, backward is
  /// still running, so memory that a gradient shares with another tensor may be read and must not be lent.
  virtual std::unique_ptr<Loan> lend(Indices parameters, bool in_pass) = 0;
  /// Runs the collectives that reduce a sparse gradient as indices and values. This rank may have none.
  virtual void reduce_sparse(size_t parameter, int sparse_dims, const std::string& name) = 0;
  /// Turns a gradient that `lend` has made dense into a sparse one again.
  virtual void make_sparse(size_t parameter, int sparse_dims) = 0;

  /// Takes the gradient off its parameter, so that autograd starts another.
  virtual void set_aside(size_t parameter) = 0;
  /// Adds that other gradient, if there is one, to the one that was set aside, and puts the sum back.
  virtual void put_back(size_t parameter) = 0;
  /// Does nothing where there is no gradient.
  virtual void scale(size_t parameter, double factor) = 0;

  /// The parameters whose gradient is another tensor than the one that was last reduced.
  virtual std::vector<size_t> replaced() = 0;
  /// A checksum of the values of all gradients.
  virtual uint64_t checksum() = 0;
  /// Records each gradient's identity and version, for `is_remembered`.
  virtual void remember() = 0;
  virtual bool is_remembered(size_t parameter) = 0;

  // An adapter can do without the rest, but then its loops are not checked and its replicas not compared.

  /// Records the identity and version of these gradients, for `change`, and forgets the earlier record.
  virtual void note(Indices /*parameters*/) {}
  /// What has become of the noted gradients. Only with `may_read` does it look at values, to tell gradients
  /// that were zeroed in place from edited ones.
  virtual Change change(bool /*may_read*/) { return Change::kNone; }
  /// A hash of the optimizer's learning rates and the like. It is asked in every step.
  virtual uint64_t hyperparameters() { return 0; }

  /// One tensor in host memory for each parameter: its weights or, from a GPU, a digest of them. The loan is
  /// only read, and never settled.
  virtual std::unique_ptr<Loan> lend_weights() { return nullptr; }
  /// Whether something other than the optimizer has written to the weights since its last step. It is asked
  /// in every step, so it must not read them.
  virtual bool weights_were_edited() { return false; }
  /// Whether the weights may be read now that the optimizer's life ends. Not if an exception is ending it.
  virtual bool ends_in_good_order() { return false; }
};

/// Shows a warning in the adapter's own way. It may throw.
using Warn = std::function<void(const std::string&)>;

/// How an adapter's threads block. Every wait of the training code goes through it, be it for other ranks,
/// for a transfer or for another thread.
struct Blocking {
  using Wait = std::function<void()>;

  /// Calls its argument while this thread holds no lock that other threads need, such as Python's GIL.
  std::function<void(const Wait&)> run = [](const Wait& wait) { wait(); };
  /// Called now and then during a wait for other ranks, which it may end by throwing.
  Check interrupt;
};

}  // namespace hvd::core
