#pragma once

#include <map>
#include <string>

#include "core/pmi/client.h"

namespace hvd::core::pmi {

/// Sets the variables that MPI_Init reads, for as long as it lives. Children must not inherit PMI's, which
/// would make them look like the ranks of an MPI launcher.
class MpiSettings {
 public:
  explicit MpiSettings(const Client& client);
  MpiSettings(const MpiSettings&) = delete;
  MpiSettings& operator=(const MpiSettings&) = delete;
  ~MpiSettings();

 private:
  void set(const char* name, const std::string& value);
  /// The user's own value stands.
  void suggest(const char* name, const std::string& value);

  std::map<std::string, std::string> earlier_;
};

}  // namespace hvd::core::pmi
