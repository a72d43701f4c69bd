// Loads and stores of the 16-bit types, which are floats in registers.
#pragma once

#include "batchrules/kernels/simd/norm.h"
#include "batchrules/kernels/simd/vector.h"

namespace batchrules::simd::BATCHRULES_ISA {

typedef uint16_t Shorts __attribute__((vector_size(kBytes / 2)));

INLINE Shorts load_shorts(const void* from, Whole) {
  Shorts value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
INLINE void store_shorts(void* to, Shorts value, Whole) { std::memcpy(to, &value, sizeof value); }

#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
INLINE Shorts load_shorts(const void* from, Part part) {
  return (Shorts)_mm256_maskz_loadu_epi16(bits(part), from);
}
INLINE void store_shorts(void* to, Shorts value, Part part) {
  _mm256_mask_storeu_epi16(to, bits(part), (__m256i)value);
}
#else
INLINE Shorts load_shorts(const void* from, Part part) {
  Shorts value{};
  std::memcpy(&value, from, part.count * sizeof(uint16_t));
  return value;
}
INLINE void store_shorts(void* to, Shorts value, Part part) {
  std::memcpy(to, &value, part.count * sizeof(uint16_t));
}
#endif

INLINE Floats load(const BFloat16* from, auto part) {
  return (Floats)(__builtin_convertvector(load_shorts(from, part), Vec<uint32_t>) << 16);
}

// To the nearest, and ties to even.
INLINE void store(BFloat16* to, Floats value, auto part) {
  const auto raw = (Vec<uint32_t>)value;
  const Vec<uint32_t> rounded = (raw + 0x7fff + (raw >> 16 & 1)) >> 16;
  const Vec<uint32_t> result = value == value ? rounded : splat<uint32_t>(0x7fc0);
  store_shorts(to, __builtin_convertvector(result, Shorts), part);
}

INLINE Floats load(const Half* from, auto part) {
  const Shorts raw = load_shorts(from, part);
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)raw);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)raw);
#else
  Floats value{};
  for (int i = 0; i < kFloats; ++i) value[i] = from_half(raw[i]);
  return value;
#endif
}

INLINE void store(Half* to, Floats value, auto part) {
#if defined(__AVX512F__)
  const auto raw = (Shorts)_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  const auto raw = (Shorts)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#else
  Shorts raw{};
  for (int i = 0; i < kFloats; ++i) raw[i] = to_half(value[i]);
#endif
  store_shorts(to, raw, part);
}

// Specialises solve() for one problem in each of the four types.
#define SOLVE_IN(Problem, function, S) \
  template <>                          \
  void solve(const Problem<S>& p) {    \
    function(p);                       \
  }
#define SOLVE_IN_ALL_TYPES(Problem, function) \
  SOLVE_IN(Problem, function, float)          \
  SOLVE_IN(Problem, function, double)         \
  SOLVE_IN(Problem, function, BFloat16)       \
  SOLVE_IN(Problem, function, Half)

}  // namespace batchrules::simd::BATCHRULES_ISA
