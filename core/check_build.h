#pragma once

#include <string>
#include <vector>

namespace hvd::core {

struct Finding {
  std::string name;
  bool available = false;
  /// What was found; or why not, and how to get it.
  std::string detail;
};

/// Looks for each backend and optional library, without starting a job.
std::vector<Finding> probe_backends();

}  // namespace hvd::core
