// Histograms. Where no range is given, each sample has its own.
#include "batchrules/core/rules.h"
#include "batchrules/core/sample_values.h"

namespace batchrules {
namespace {

using Range = std::tuple<Tensor, Tensor>;
using Bounds = std::optional<std::vector<double>>;

// [N] -> the least and the greatest value, moved apart by `margin` if they are equal.
Range span_of(const Tensor& values, double margin) {
  const Tensor low = values.amin(0), high = values.amax(0);
  require_all(low.isfinite() & high.isfinite(), "the range of the values is not finite");
  const Tensor spread = cast(low.eq(high) * margin, values.scalar_type());
  return {low - spread, high + spread};
}

Tensor add_up(const SymInt& size, const Tensor& bins, const Tensor& weights) {
  return at::zeros_symint({size}, weights.options()).scatter_add(0, bins, weights);
}

// The bin of a value is computed in its own dtype, step by step as the kernel does.
Tensor histc(const Tensor& self, int64_t bins, const Scalar& min, const Scalar& max) {
  const Tensor empty = Call::current().probe()[0].toTensor();
  if (self.sym_numel() == 0) return empty;
  const Tensor values = self.detach().flatten();
  Tensor low, high;  // With OpenMP, Clang 16 lets no lambda capture a structured binding.
  std::tie(low, high) = min.toDouble() == max.toDouble() ? span_of(values, 1)
                                                         : Range{at::full({}, min, self.options()),
                                                                 at::full({}, max, self.options())};
  const Tensor inside = values.ge(low) & values.le(high);
  const auto offsets = [&](const Tensor& ends) {
    return self.is_floating_point() ? ends - low : ends.to(at::kLong) - low.to(at::kLong);
  };
  const Tensor bin = (offsets(values) * bins).div(offsets(high), "trunc").to(at::kLong);
  return add_up(bins, bin.clamp(0, bins - 1), inside.to(at::kLong)).to(empty.scalar_type());
}

Tensor bincount(const Tensor& self, const Tensor& weights, const SymInt& min_length) {
  const Tensor empty = Call::current().probe()[0].toTensor();
  if (self.sym_numel() == 0) return empty;
  const Tensor bins = cast(self, at::kLong);
  require_all(bins.ge(0), "the values must not be negative");
  const int64_t size = agreed_size(bins.max() + 1, min_length.guard_int(__FILE__, __LINE__));
  return add_up(size, bins,
                weights.defined() ? cast(weights, empty.scalar_type()) : at::ones_like(bins));
}

// [*, D] -> [N, D]
Tensor as_points(const Tensor& self) { return self.detach().unsqueeze(0).flatten(0, -2); }

// As linspace does, this counts each half of the edges from its own end.
Tensor even_edges(const Tensor& values, int64_t bins) {
  const auto [low, high] = span_of(values, 0.5);
  const Tensor step = (high - low) / bins, steps = at::arange(bins + 1, values.options());
  return at::where(steps.lt((bins + 1) / 2), low + step * steps, high - step * (bins - steps));
}

// Points [N, D] between D vectors of edges -> a tensor with a dimension for each vector.
Tensor count_points(const Tensor& points, const Tensors& edges, const Tensor& weight,
                    bool density) {
  Tensor weights = weight.defined() ? weight.detach().flatten()
                                    : at::ones_symint({points.sym_size(0)}, points.options());
  Tensor cell = at::zeros({}, points.options().dtype(at::kLong));
  Tensor volume = at::ones({}, points.options());
  for (int64_t dim = 0; dim < std::ssize(edges); ++dim) {
    const Tensor values = points.select(1, dim).contiguous(), ends = edges[dim].detach();
    const SymInt bins = ends.sym_size(0) - 1;
    const Tensor after = at::searchsorted(ends.contiguous(), values, false, /*right=*/true);
    cell = cell * bins + (after - 1).clamp(0, bins - 1);
    weights = at::where(values.ge(ends[0]) & values.le(ends[-1]), weights, 0);
    volume = volume.unsqueeze(-1) * ends.diff();
  }
  const Tensor counts = add_up(volume.sym_numel(), cell, weights).reshape_as(volume);
  return density ? counts / counts.sum() / volume : counts;
}

std::tuple<Tensor, Tensor> histogram_between(const Tensor& self, const Tensor& edges,
                                             const Tensor& weight, bool density) {
  Call::current().probe();
  return {count_points(as_points(self.unsqueeze(-1)), {edges}, weight, density), edges.clone()};
}

std::tuple<Tensor, Tensor> histogram(const Tensor& self, int64_t bins, const Bounds& range,
                                     const Tensor& weight, bool density) {
  Tensor edges = Call::current().probe()[1].toTensor();
  const Tensor points = as_points(self.unsqueeze(-1));
  if (!range && self.sym_numel() > 0) edges = even_edges(points.squeeze(1), bins);
  return {count_points(points, {edges}, weight, density), edges};
}

Tensors grid_edges(const Tensor& self, const Dims& bins, const Bounds& range) {
  Tensors edges = Call::current().probe()[0].toTensorVector();
  if (range || self.sym_numel() == 0) return edges;
  const Tensor points = as_points(self);
  for (size_t dim = 0; dim < bins.size(); ++dim) {
    edges[dim] = even_edges(points.select(1, dim), bins[dim]);
  }
  return edges;
}

Tensor count_between(const Tensor& self, const Tensors& edges, const Tensor& weight, bool density) {
  Call::current().probe();
  return count_points(as_points(self), edges, weight, density);
}

Tensor count_in_grid(const Tensor& self, const Dims& bins, const Bounds& range,
                     const Tensor& weight, bool density) {
  std::optional<at::ArrayRef<double>> bounds;
  if (range) bounds = *range;
  return count_between(self, at::_histogramdd_bin_edges(self, bins, bounds), weight, density);
}

}  // namespace

RULES(rules) {
  rules.decompose<histc>("histc");
  rules.decompose<bincount>("bincount");
  rules.decompose<histogram>("histogram.bin_ct");
  rules.decompose<histogram_between>("histogram.bins_tensor");
  rules.decompose<grid_edges>("_histogramdd_bin_edges");
  rules.decompose<count_between>("_histogramdd_from_bin_tensors");
  rules.decompose<count_in_grid>("_histogramdd_from_bin_cts");
  rules.composite({"histogramdd", "histogramdd.int_bins", "histogramdd.TensorList_bins"});
}

}  // namespace batchrules
