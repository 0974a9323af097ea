#pragma once

#include <optional>

#include "bindings/python/native/capsules.h"

namespace hvd::python {

/// Reads and makes a framework's arrays through DLPack's C exchange API. Capsules and the Python functions
/// around them would be a third of a small collective.
class DirectAccess {
 public:
  /// `description` is an adapter's `direct_access`, which hvdcpp/_core/collectives/base.py documents.
  explicit DirectAccess(py::handle description);

  /// None unless it is a plain array of real numbers in host memory. The view is valid while the array lives.
  std::optional<ops::Tensor> view(py::handle array) const;
  /// Only for the results of inputs that `view` has accepted.
  py::object adopt(ops::OwnedTensor tensor) const;

 private:
  py::handle type_;
  py::handle needs_export_;
  const dlpack::ExchangeApi* api_ = nullptr;
};

}  // namespace hvd::python
