#include "batchrules/kernels/simd/slab.h"

namespace batchrules::simd::BATCHRULES_ISA {
namespace {

template <class S, class T>
void forward(const Prelu<S, T>& p) {
  for_slabs<T>(p.images, [&](const Slab<T>& slab) {
    const S* x = p.x[slab.lane];
    const T* slope = p.slope[slab.lane] + slab.start;
    S* y = slab.output(p.y);
    slab.each([&](auto at) INLINED {
      const Vec<T> value = at.get(x);
      at.put(y, value > 0 ? value : value * at.of(slope));
    });
  });
}

template <class S, class T>
void backward(const PreluBackward<S, T>& p) {
  for_slabs<T>(p.images, [&](const Slab<T>& slab) {
    const S *grad = p.grad[slab.lane], *x = p.x[slab.lane];
    const T* slope = p.slope[slab.lane] + slab.start;
    S* grad_x = p.grad_x ? slab.output(p.grad_x) : nullptr;
    slab.sum([&](auto at) INLINED {
      const Vec<T> g = at.get(grad), value = at.get(x);
      if (grad_x) at.put(grad_x, value > 0 ? g : g * at.of(slope));
      return Terms<T>{value > 0 ? Vec<T>{} : g * value};
    });
    if (!p.grad_slope) return;
    T* grad_slope = p.grad_slope + slab.channel_index();
    for (int64_t c = 0; c < slab.channels; ++c) grad_slope[c] = slab.sums[c].first;
  });
}

}  // namespace

SOLVE_IN_ALL_TYPES(Prelu, forward)
SOLVE_IN_ALL_TYPES(PreluBackward, backward)

}  // namespace batchrules::simd::BATCHRULES_ISA
