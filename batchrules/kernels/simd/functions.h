// exp, sigmoid and tanh of float vectors, to a few units in the last place. NaN stays NaN.
#pragma once

#include "batchrules/kernels/simd/vector.h"

namespace batchrules::simd::BATCHRULES_ISA {

// exp(x) = 2^n * exp(r) with |r| <= ln(2) / 2. It is 0 below -87 and infinite above 88.
INLINE Floats exp(Floats x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves an integer in the low bits.
  const Floats shifted = x * kLog2E + kRounder;
  const Floats n = shifted - kRounder;
  const Floats r = x - n * kLn2High - n * kLn2Low;
  Floats series = splat(1.0f / 5040);
  constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  UNROLL for (const float term : kTerms) { series = series * r + term; }
  const auto power = (Floats)(((Vec<uint32_t>)shifted + 127) << 23);
  return x < -87.0f ? Floats{} : x > 88.0f ? splat(__builtin_inff()) : series * power;
}

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }

INLINE Floats tanh(Floats x) {
  // Near 0 the quotient cancels, and the series is exact to rounding.
  const Floats s = x * x;
  const Floats near =
      x + x * s * (-1.0f / 3 + s * (2.0f / 15 + s * (-17.0f / 315 + s * (62.0f / 2835))));
  // By symmetry the quotient stays under 1, where its rounding is smaller.
  const Floats far = 1.0f - 2.0f / (1.0f + exp(x < 0.0f ? -2.0f * x : 2.0f * x));
  return s < 0.09f ? near : x < 0.0f ? -far : far;
}

}  // namespace batchrules::simd::BATCHRULES_ISA
