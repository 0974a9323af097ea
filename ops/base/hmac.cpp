#include "ops/base/hmac.h"

#include <unistd.h>

#include <array>
#include <bit>
#include <cmath>

#include "ops/base/error.h"

namespace hvd::ops {
namespace {

constexpr size_t kShaBlock = 64;

/// The standard's constants: the first 32 bits after the point of a root of each of the first primes.
template <size_t kCount>
std::array<uint32_t, kCount> prime_root_fractions(double degree) {
  std::array<uint32_t, kCount> fractions{};
  int prime = 1;
  for (uint32_t& fraction : fractions) {
    for (int divisor = 0; divisor != prime;) {
      ++prime;
      for (divisor = 2; prime % divisor != 0;) ++divisor;
    }
    fraction = static_cast<uint32_t>(std::ldexp(std::fmod(std::pow(prime, 1 / degree), 1), 32));
  }
  return fractions;
}

void append_big_endian(std::string& bytes, uint64_t value, int size) {
  while (size-- > 0) bytes += static_cast<char>(value >> (8 * size));
}

void absorb_block(std::array<uint32_t, 8>& state, std::string_view block) {
  using std::rotr;
  static const auto kRoundConstants = prime_root_fractions<64>(3);
  std::array<uint32_t, 64> words{};
  for (size_t i = 0; i < kShaBlock; ++i) words[i / 4] = words[i / 4] << 8 | static_cast<uint8_t>(block[i]);
  for (size_t i = 16; i < words.size(); ++i) {
    const uint32_t early = words[i - 15];
    const uint32_t late = words[i - 2];
    words[i] = words[i - 16] + words[i - 7] + (rotr(early, 7) ^ rotr(early, 18) ^ early >> 3) +
               (rotr(late, 17) ^ rotr(late, 19) ^ late >> 10);
  }
  std::array<uint32_t, 8> working = state;
  for (size_t i = 0; i < words.size(); ++i) {
    const auto [a, b, c, d, e, f, g, h] = working;
    const uint32_t first =
        h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) + kRoundConstants[i] + words[i];
    const uint32_t second = (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    working = {first + second, a, b, c, d + first, e, f, g};
  }
  for (size_t i = 0; i < state.size(); ++i) state[i] += working[i];
}

std::string sha256(std::string bytes) {
  const uint64_t bits = uint64_t{8} * bytes.size();
  bytes += '\x80';
  while ((bytes.size() + sizeof bits) % kShaBlock != 0) bytes += '\0';
  append_big_endian(bytes, bits, sizeof bits);
  static const auto kInitialState = prime_root_fractions<8>(2);
  auto state = kInitialState;
  for (size_t start = 0; start < bytes.size(); start += kShaBlock) {
    absorb_block(state, std::string_view(bytes).substr(start));
  }
  std::string digest;
  for (const uint32_t word : state) append_big_endian(digest, word, sizeof word);
  return digest;
}

std::string hexadecimal(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes) {
    for (const int shift : {4, 0}) text += "0123456789abcdef"[static_cast<uint8_t>(byte) >> shift & 15];
  }
  return text;
}

}  // namespace

std::string hmac_sha256(std::string_view key, std::string_view message) {
  const auto padded_key = [&](char mask) {
    std::string block = key.size() > kShaBlock ? sha256(std::string(key)) : std::string(key);
    block.resize(kShaBlock);
    for (char& byte : block) byte = static_cast<char>(byte ^ mask);
    return block;
  };
  return hexadecimal(sha256(padded_key(0x5c) + sha256(cat(padded_key(0x36), message))));
}

std::string random_token() {
  std::string bytes(16, '\0');
  if (getentropy(bytes.data(), bytes.size()) != 0) fail_system("get random bytes");
  return hexadecimal(bytes);
}

bool equal_in_constant_time(std::string_view left, std::string_view right) {
  if (left.size() != right.size()) return false;
  int difference = 0;
  for (size_t i = 0; i < left.size(); ++i) difference |= left[i] ^ right[i];
  return difference == 0;
}

}  // namespace hvd::ops
