#pragma once

#include <span>
#include <string>

#include "core/negotiation/request.h"

namespace hvd::core {

/// The error for the first thing that these announcements of one key disagree on, with who said what. Empty
/// if they differ in nothing but strides.
std::string find_mismatch(std::span<const Announcement> claims);

}  // namespace hvd::core
