#include "batchrules/kernels/distances.h"

#include "batchrules/kernels/simd/distances.h"

namespace batchrules::kernels {
namespace {

std::optional<simd::Metric> metric_of(const Tensor& x, double p) {
  if (x.scalar_type() != at::kFloat && x.scalar_type() != at::kDouble) return std::nullopt;
  if (p == 1) return simd::Metric::kManhattan;
  if (p == 2) return simd::Metric::kEuclidean;
  return std::isinf(p) ? std::optional(simd::Metric::kLargest) : std::nullopt;
}

}  // namespace

Tensors distances(const Tensor& x, double p) {
  const auto metric = metric_of(x, p);
  if (!metric) return {};
  return with_real_type(x, [&]<class T>(T) -> Tensors {
    const int64_t lanes = x.size(0), count = x.size(1);
    const Tensor points = dense(x.mT(), x.scalar_type()),
                 result = at::empty({lanes, count * (count - 1) / 2}, x.scalar_type());
    simd::run(simd::Distances<T>{lanes, x.size(2), count, *metric, lanes_of<T>(points),
                                 pointer<T>(result)});
    return {result};
  });
}

Tensors distances_backward(const Tensor& grad, const Tensor& x, const Tensor& distances, double p) {
  const auto metric = metric_of(x, p);
  if (!metric) return {};
  return with_real_type(x, [&]<class T>(T) -> Tensors {
    Tensors in{x.mT(), distances, grad};
    for (auto& each : in) each = dense(each, x.scalar_type());
    const Tensor result = at::empty(with_lanes(in[0], count_lanes(in)), x.scalar_type());
    simd::run(simd::DistancesBackward<T>{result.size(0), x.size(2), x.size(1), *metric,
                                         lanes_of<T>(in[0]), lanes_of<T>(in[1]), lanes_of<T>(in[2]),
                                         pointer<T>(result)});
    return {result.mT().contiguous()};
  });
}

}  // namespace batchrules::kernels
