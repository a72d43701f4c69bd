// Writing a result that is too large to stay in cache. An ordinary store first reads the line that
// it overwrites; these do not, which halves the traffic.
#pragma once

#include "batchrules/kernels/simd/vector.h"

namespace batchrules::simd::BATCHRULES_ISA {

// One thread's streamed writes. They are visible to other threads once it is destroyed.
struct Stream {
  void write(const float* from, int64_t count, float* to) const {
    int64_t i = 0;
#ifdef __AVX2__
    i = smaller(count, -reinterpret_cast<uintptr_t>(to) / sizeof(float) % kLine);
    copy(from, i, to);
    for (const int64_t end = i + (count - i) / kLine * kLine; i < end; i += kFloats) {
#ifdef __AVX512F__
      _mm512_stream_ps(to + i, load(from + i));
#else
      _mm256_stream_ps(to + i, load(from + i));
#endif
    }
#endif
    copy(from + i, count - i, to + i);
  }

#ifdef __AVX2__
  ~Stream() { _mm_sfence(); }
#endif
};

}  // namespace batchrules::simd::BATCHRULES_ISA
