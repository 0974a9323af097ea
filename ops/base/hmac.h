#pragma once

#include <string>
#include <string_view>

namespace hvd::ops {

/// HMAC-SHA256 (RFC 2104 and FIPS 180-4), in hexadecimal. The wheel may link no library that has it.
std::string hmac_sha256(std::string_view key, std::string_view message);

/// 128 unpredictable bits, in hexadecimal.
std::string random_token();

/// Takes equally long wherever the texts differ.
bool equal_in_constant_time(std::string_view left, std::string_view right);

}  // namespace hvd::ops
