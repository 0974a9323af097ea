#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cstddef>
#include <string_view>

namespace hvd::ops {

/// A name in Linux's abstract socket namespace, which leaves no file behind but has no permissions.
class AbstractAddress {
 public:
  explicit AbstractAddress(std::string_view name) {
    const size_t length = name.copy(address_.sun_path + 1, sizeof(address_.sun_path) - 1);
    size_ = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  }

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }
  socklen_t size() const { return size_; }

 private:
  sockaddr_un address_{.sun_family = AF_UNIX, .sun_path = {}};
  socklen_t size_;
};

}  // namespace hvd::ops
