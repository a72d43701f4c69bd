// Max pooling in two and three dimensions, whose CPU kernel in PyTorch is a scalar loop with a
// branch a value.
#include "batchrules/core/devices.h"
#include "batchrules/core/fused.h"
#include "batchrules/core/rules.h"
#include "batchrules/kernels/pool.h"

namespace batchrules {

template <class T = Tensor>
struct Pooled {
  T y{}, indices{};
};

namespace {

enum Option { kWindow, kStride, kPadding, kDilation };

at::IntArrayRef option(const Dims& options, Option index) {
  const size_t dims = options.size() / 4;
  return at::IntArrayRef(options).slice(dims * index, dims);
}

bool is_3d(const Dims& options) { return options.size() == 12; }

// [L, N, C, *S] -> [L * N, C, *S]. Without an N, the lanes are the batch already.
Tensor folded(const Tensor& lanes, const Dims& options) {
  return lanes.dim() == 5 + is_3d(options) ? lanes.flatten(0, 1) : lanes;
}

Tensor unfolded(const Tensor& result, const Tensor& x) {
  return result.dim() == x.dim() ? result : result.unflatten_symint(0, x.sym_sizes().slice(0, 2));
}

SymInt most_lanes(const Tensor& x) { return int32_samples(x, product(x.sym_sizes().slice(1))); }

Tensors portable(const Tensor& x, const Dims& options, bool ceil_mode) {
  const auto pool = is_3d(options) ? at::max_pool3d_with_indices : at::max_pool2d_with_indices;
  return in_lanes_of(most_lanes(x), {x}, [&](const Tensors& piece) {
    const auto [y, indices] =
        pool(folded(piece[0], options), option(options, kWindow), option(options, kStride),
             option(options, kPadding), option(options, kDilation), ceil_mode);
    return Tensors{unfolded(y, piece[0]), unfolded(indices, piece[0])};
  });
}

// The operator is only ever called by the rule below, so here it has lanes.
Tensors derivative(const Saved<Input, Pooled>& saved) {
  const Dims options = saved.option<Dims>("options");
  const auto backward =
      is_3d(options) ? at::max_pool3d_with_indices_backward : at::max_pool2d_with_indices_backward;
  const Tensors all{saved.grads.y, saved.inputs.x, saved.outputs.indices};
  return in_lanes_of(most_lanes(saved.inputs.x), all, [&](const Tensors& piece) {
    const Tensor &grad = piece[0], &x = piece[1], &indices = piece[2];
    const Tensor found =
        backward(folded(grad, options), folded(x, options), option(options, kWindow),
                 option(options, kStride), option(options, kPadding), option(options, kDilation),
                 saved.option<bool>("ceil_mode"), folded(indices, options));
    return Tensors{unfolded(found, x)};
  });
}

const Fused fused({.name = "max_pool",
                   .arguments = "Tensor x, int[] options, bool ceil_mode",
                   .outputs = 2,
                   .differentiable = 1,
                   .kernel = Fused::typed<kernels::max_pool>,
                   .portable = Fused::typed<portable>,
                   .derivative = Fused::derived<derivative>,
                   .keeps_outputs = mask_of(Pooled<bool>{.indices = true})});

template <int64_t dims>
std::optional<Pooled<>> max_pool(const Tensor& x, const Dims& window, const Dims& stride,
                                 const Dims& padding, const Dims& dilation, bool ceil_mode) {
  Dims options;
  for (const Dims& each : {window, stride.empty() ? window : stride, padding, dilation}) {
    RULE_EXPECT(each.size() == 1 || each.size() == dims, "an option has the wrong length");
    for (int64_t d = 0; d < dims; ++d) options.push_back(each[d % each.size()]);
  }
  bool regular = (x.dim() == dims + 1 || x.dim() == dims + 2) && x.sym_numel() != 0;
  for (int64_t d = 0; d < dims; ++d) {
    const auto at = [&](Option index) { return option(options, index)[d]; };
    regular &= std::min({at(kWindow), at(kStride), at(kDilation)}) > 0 && at(kPadding) >= 0 &&
               at(kPadding) <= at(kWindow) / 2;
  }
  if (!regular) {
    Call::current().probe();
    return std::nullopt;
  }
  return named<Pooled>(fused(x, options, ceil_mode));
}

}  // namespace

RULES(rules) {
  rules.decompose<max_pool<2>>("max_pool2d_with_indices");
  rules.decompose<max_pool<3>>("max_pool3d_with_indices");
}

}  // namespace batchrules
