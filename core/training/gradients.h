#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "core/engine/operation.h"

namespace hvd::core {

/// Parameters, by their position in a reducer's list.
using Indices = std::span<const size_t>;

/// Gradients lent to the runtime to be reduced in place. Their memory lives as long as the loan.
class Loan {
 public:
  virtual ~Loan() = default;

  virtual std::vector<Tensor> tensors() = 0;
  /// The tensors now hold the result. Those that were stand-ins, compressed ones say, are copied back.
  virtual void settle() = 0;
};

/// A framework's gradients, as its adapter shows them to the reducer. Called only from within the reducer's
/// own methods, on their caller's thread.
class Gradients {
 public:
  /// A sparse gradient's form is its number of sparse dimensions.
  enum Form : int { kNone = -1, kDense = 0 };

  virtual ~Gradients() = default;

  virtual std::vector<int> forms(Indices parameters) = 0;
  /// Makes a gradient dense first, and zeros where there is none. `in_pass`: backward is still running, so
  /// memory that a gradient shares with another tensor may still be read and must not be lent.
  virtual std::unique_ptr<Loan> lend(Indices parameters, bool in_pass) = 0;
  /// Runs the collectives that reduce a sparse gradient. This rank may have none.
  virtual void reduce_sparse(size_t parameter, int sparse_dims, const std::string& name) = 0;

  /// Whether nothing else, a later hook say, will touch the gradient that is being reported right now.
  virtual bool is_final(size_t parameter) = 0;
  /// The parameters whose gradient is another tensor than the one that was last reduced.
  virtual std::vector<size_t> replaced() = 0;

  /// From now on, call the reducer's `before_accumulation` for these. It costs a hook, so few get it.
  virtual void guard(Indices parameters) = 0;
  /// Takes the gradient off its parameter, so that autograd starts another.
  virtual void set_aside(size_t parameter) = 0;
  /// Adds that other one, if any, to the gradient that was set aside, and puts the sum back.
  virtual void put_back(size_t parameter) = 0;
  /// Does nothing where there is no gradient.
  virtual void scale(size_t parameter, double factor) = 0;

  /// A checksum of the values of all gradients.
  virtual uint64_t checksum() = 0;
  /// Notes each gradient's identity and version, for `is_remembered`.
  virtual void remember() = 0;
  virtual bool is_remembered(size_t parameter) = 0;

  // An adapter can do without the rest, but then its replicas are not compared.

  /// For errors and the timeline.
  virtual std::string name_of(size_t parameter) { return cat(parameter); }
  /// One tensor in host memory for each parameter: its weights or, from a GPU, a digest of them. The loan is
  /// only read, and never settled.
  virtual std::unique_ptr<Loan> lend_weights() { return nullptr; }
  /// Whether something other than the optimizer has written to the weights since its last step. Asked in
  /// every step, so it must not read them.
  virtual bool weights_were_edited() { return false; }
};

/// Runtime::wait, with whatever an adapter must do around a wait.
using Wait = std::function<void(Operation&)>;

}  // namespace hvd::core
