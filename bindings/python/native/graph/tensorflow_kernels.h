#pragma once

#include <span>

#include "bindings/python/native/graph/tensorflow_api.h"

namespace hvd::python::graph::tensorflow {

/// What a node does.
enum class Task : uint8_t { kCollective, kCompare, kJoin, kQuery };

/// What a kQuery returns. hvdcpp/tensorflow/_ops.py has the same numbers.
enum class Query : uint8_t { kRank, kSize, kLocalRank, kLocalSize, kIncluded };

/// Registers the op's kernels. They work in host memory: on a GPU, TensorFlow copies the `arguments`.
void register_kernels(const char* op, Task task, std::span<const std::string> arguments);

}  // namespace hvd::python::graph::tensorflow
