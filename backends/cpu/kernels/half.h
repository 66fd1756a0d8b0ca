// IEEE half precision without hardware support.
#pragma once

#include <cstdint>
#include <cstring>

namespace mlxcel {

// These are static so that the linker never swaps in a copy built for another instruction set.
template <class To, class From>
static inline To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Takes one value or a vector of them, zero-extended to 32 bits. Multiplying by 2^112 moves the
// exponent's bias from 15 to 127 and normalizes subnormals.
template <class Float, class Bits>
static inline Float widen_half(Bits half) {
  const Bits magnitude = bits_as<Bits>(bits_as<Float>((half & 0x7fffu) << 13) * 0x1p112f);
  const Bits not_finite = (((half & 0x7c00u) + 0x400u) >> 15) * 0x7f800000u;
  return bits_as<Float>(magnitude | not_finite | (half & 0x8000u) << 16);
}

// Rounds to nearest, ties to even.
static inline uint16_t narrow_to_half(float value) {
  const uint32_t sign = bits_as<uint32_t>(value) >> 16 & 0x8000;
  const uint32_t magnitude = bits_as<uint32_t>(value) & 0x7fffffff;
  if (magnitude > 0x7f800000) return sign | 0x7e00;
  if (magnitude >= 0x47800000) return sign | 0x7c00;
  if (magnitude < 0x38800000) {  // subnormal: adding 0.5 shifts and rounds the mantissa for us
    return sign | (bits_as<uint32_t>(bits_as<float>(magnitude) + 0.5f) & 0x7ff);
  }
  return sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

}  // namespace mlxcel
