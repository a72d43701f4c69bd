// Vectors of the instruction set being compiled, on the compiler's own vector types.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "batchrules/kernels/simd/support.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

namespace batchrules::simd::BATCHRULES_ISA {

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif

// The 16-bit types are enums. Clang names their vectors while it weighs the overloads of load().
template <class T>
  requires(!std::is_enum_v<T>)
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
  typedef T unaligned __attribute__((vector_size(kBytes), aligned(alignof(T))));
};
template <class T>
using Vec = typename VectorOf<T>::type;
template <class T>
constexpr int kWidth = kBytes / sizeof(T);

// What a vector holds. narrow.h has the types that are widened on their way in.
template <class T>
concept Element = sizeof(T) >= 4;

using Floats = Vec<float>;
constexpr int kFloats = kWidth<float>;
constexpr int64_t kLine = 64 / sizeof(float);  // The floats of a cache line.

template <class T>
INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

// How much of a vector is in use: all of it, or its first `count` elements.
struct Whole {};
struct Part {
  int count;
};

template <class T>
INLINE auto in_use(Part part) {
  decltype(Vec<T>{} < Vec<T>{}) index{};
  UNROLL for (int i = 0; i < kWidth<T>; ++i) index[i] = i;
  return index < part.count;
}

template <Element T>
INLINE Vec<T> load(const T* from, Whole = {}) {
  return *reinterpret_cast<const typename VectorOf<T>::unaligned*>(from);
}

template <Element T>
INLINE void store(T* to, Vec<T> value, Whole = {}) {
  *reinterpret_cast<typename VectorOf<T>::unaligned*>(to) = value;
}

// Starts loading what is `ahead` elements on. That may be past the end, which does no harm.
template <class T>
INLINE void prefetch(const T* data, int64_t ahead) {
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data) + ahead * sizeof(T)), 0, 2);
}

// AddressSanitizer does not see masked moves, so under it they are done by element.
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
INLINE unsigned bits(Part part) { return (1U << part.count) - 1; }
INLINE Floats load(const float* from, Part part) { return _mm512_maskz_loadu_ps(bits(part), from); }
INLINE Vec<double> load(const double* from, Part part) {
  return _mm512_maskz_loadu_pd(bits(part), from);
}
INLINE void store(float* to, Floats value, Part part) {
  _mm512_mask_storeu_ps(to, bits(part), value);
}
INLINE void store(double* to, Vec<double> value, Part part) {
  _mm512_mask_storeu_pd(to, bits(part), value);
}
#else
// The elements not in use are zero.
template <Element T>
INLINE Vec<T> load(const T* from, Part part) {
  if (part.count == kWidth<T>) return load(from);
  Vec<T> value{};
  for (int i = 0; i < part.count; ++i) value[i] = from[i];
  return value;
}

template <Element T>
INLINE void store(T* to, Vec<T> value, Part part) {
  if (part.count == kWidth<T>) return store(to, value);
  for (int i = 0; i < part.count; ++i) to[i] = value[i];
}

#if defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
INLINE Floats load(const float* from, Part part) {
  if (part.count == kFloats) return load(from);
  return _mm256_maskload_ps(from, reinterpret_cast<__m256i>(in_use<float>(part)));
}
// AVX2's masked store is microcode on AMD, so the part goes out in runs of four, two and one.
INLINE void store(float* to, Floats value, Part part) {
  if (part.count == kFloats) return store(to, value);
  __m128 rest = _mm256_castps256_ps128(value);
  if (part.count & 4) {
    _mm_storeu_ps(to, rest);
    rest = _mm256_extractf128_ps(value, 1), to += 4;
  }
  if (part.count & 2) {
    std::memcpy(to, &rest, 2 * sizeof(float));
    rest = _mm_movehl_ps(rest, rest), to += 2;
  }
  if (part.count & 1) *to = rest[0];
}
#endif
#endif

// Zero in the elements not in use.
template <class T>
INLINE Vec<T> only(Vec<T> value, Whole) {
  return value;
}
template <class T>
INLINE Vec<T> only(Vec<T> value, Part part) {
  return in_use<T>(part) ? value : Vec<T>{};
}

// The part of a vector that covers what is left of `count` elements.
template <class T>
INLINE Part first(int64_t count) {
  return {static_cast<int>(smaller(count, kWidth<T>))};
}

// Calls body(index, Whole or Part) for each vector of `count` elements.
template <class T, class Body>
INLINE void for_vectors(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kWidth<T> <= count; i += kWidth<T>) body(i, Whole{});
  if (i < count) body(i, first<T>(count - i));
}

template <class T>
INLINE void copy(const T* from, int64_t count, T* to) {
  for_vectors<T>(count,
                 [&](int64_t i, auto part) INLINED { store(to + i, load(from + i, part), part); });
}

template <class T>
INLINE void clear(T* data, int64_t count) {
  std::memset(data, 0, count * sizeof(T));
}

// Element i of the result is element pick(i) of a followed by b.
template <class T, class Pick>
INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b, Pick) {
  return [&]<int... I>(std::integer_sequence<int, I...>) INLINED {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pick{}(I)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){Pick{}(I)...});
#endif
  }(std::make_integer_sequence<int, kWidth<T>>());
}

// Combines all elements, by halves.
template <class T, int Half = kWidth<T> / 2, class Combine>
INLINE T fold(Vec<T> value, const Combine& combine) {
  if constexpr (Half == 0) {
    return value[0];
  } else {
    const Vec<T> swapped = shuffle<T>(value, value, [](int i) { return i ^ Half; });
    return fold<T, Half / 2>(combine(value, swapped), combine);
  }
}

template <class T>
INLINE T total(Vec<T> value) {
  return fold<T>(value, [](Vec<T> a, Vec<T> b) INLINED { return a + b; });
}

// The terms of two sums, and the sums.
template <class T>
struct Terms {
  Vec<T> first{}, second{};
  INLINE void add(const Terms& other, auto part) {
    first += only<T>(other.first, part);
    second += only<T>(other.second, part);
  }
};
struct Sums {
  double first = 0, second = 0;
};

// Sums terms(index, Whole or Part) over `count` elements. Short runs are added in T and the runs in
// double, so the error does not grow with the count.
template <class T, class Function>
INLINE Sums sum_vectors(int64_t count, const Function& terms) {
  constexpr int64_t kRun = 128 * kWidth<T>;
  Sums sums;
  for (int64_t i = 0; i < count;) {
    const int64_t end = smaller(i + kRun, count);
    Terms<T> even, odd;  // Two chains hide the latency of an addition.
    for (; i + 2 * kWidth<T> <= end; i += 2 * kWidth<T>) {
      even.add(terms(i, Whole{}), Whole{});
      odd.add(terms(i + kWidth<T>, Whole{}), Whole{});
    }
    for (; i < end; i += kWidth<T>) even.add(terms(i, first<T>(end - i)), first<T>(end - i));
    sums.first += total<T>(even.first + odd.first);
    sums.second += total<T>(even.second + odd.second);
  }
  return sums;
}

// Transposes a square of floats in registers, by rounds of interleaving. AVX2 interleaves only
// within half a vector, so it transposes the four quarters and then swaps two of them.
INLINE void transpose(Floats (&rows)[kFloats]) {
  constexpr int kSide = kBytes == 32 ? 4 : kFloats, kHalf = kSide / 2;
  static constexpr auto low = [](int i) { return i - i % kSide + i % kSide / 2 + i % 2 * kFloats; };
  UNROLL for (int round = 1; round < kSide; round *= 2) {
    Floats mixed[kFloats];
    UNROLL for (int r = 0; r < kFloats / 2; ++r) {
      const int upper = r / kHalf * kSide + r % kHalf;
      const Floats a = rows[upper], b = rows[upper + kHalf];
      mixed[2 * r] = shuffle<float>(a, b, low);
      mixed[2 * r + 1] = shuffle<float>(a, b, [](int i) { return low(i) + kHalf; });
    }
    UNROLL for (int r = 0; r < kFloats; ++r) rows[r] = mixed[r];
  }
  if constexpr (kSide < kFloats) {
    UNROLL for (int r = 0; r < kSide; ++r) {
      const Floats a = rows[r], b = rows[r + kSide];
      rows[r] = shuffle<float>(a, b, [](int i) { return i % kSide + i / kSide * kFloats; });
      rows[r + kSide] =
          shuffle<float>(a, b, [](int i) { return kSide + i % kSide + i / kSide * kFloats; });
    }
  }
}

}  // namespace batchrules::simd::BATCHRULES_ISA
