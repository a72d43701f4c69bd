// Products of floats on the matrix unit of recent Xeons (AMX), which multiplies only bfloat16.
//
// A float is the exact sum of three bfloat16 pieces. Of the nine products of two floats' pieces,
// the three smallest are below a float's own rounding. The other six are exact, and are summed in
// float.
#pragma once

#include "batchrules/kernels/simd/panel.h"

// The builder defines BATCHRULES_NO_AMX where the assembler lacks the instructions.
#if defined(__AVX512F__) && !defined(BATCHRULES_NO_AMX)
#define BATCHRULES_PIECES 1
#else
#define BATCHRULES_PIECES 0
#endif

namespace batchrules::simd::BATCHRULES_ISA {

// One thread's use of the unit, for blocks of b of up to these sizes.
class Pieces {
 public:
  static constexpr int64_t kSide = 32;  // Rows, columns and steps are taken so many at a time.

  // Whether there is a unit, and it beats the vector registers on a block of these sizes.
  static bool pay(int64_t rows, int64_t depth, int64_t columns);

  Pieces(int64_t depth, int64_t columns);
  ~Pieces();

  // Takes a block of b, whose row k is multiplied by scales[k] if there are scales.
  void fill(Matrix b, int64_t depth, int64_t columns, const float* scales);

  // c (+)= a * b + bias, for at most kSide rows. The unit drops subnormal numbers, and infinity has
  // no pieces, so rows of extreme size are left as they were. Returns a bit for each of them.
  uint32_t multiply(Matrix a, int64_t rows, float* c, int64_t c_stride, bool accumulate,
                    const float* bias) const;

 private:
  const Scratch<float> a_, b_;
  int64_t depth_ = 0, columns_ = 0;
  bool moderate_ = false;
  alignas(64) char earlier_[64];  // The configuration that another library may count on.
};

}  // namespace batchrules::simd::BATCHRULES_ISA
