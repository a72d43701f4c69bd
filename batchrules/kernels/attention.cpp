#include "batchrules/kernels/attention.h"

#include "batchrules/kernels/simd/attention.h"

namespace batchrules::kernels {
namespace {

template <class T = const float>
simd::Heads<T> heads_of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  const auto stride = [&](int64_t dim) { return tensor.size(dim) == 1 ? 0 : tensor.stride(dim); };
  return {const_cast<T*>(tensor.const_data_ptr<float>()), stride(0), stride(1), stride(2),
          stride(3)};
}

Tensor with_dense_rows(const Tensor& tensor) {
  return tensor.stride(4) == 1 ? tensor : tensor.contiguous();
}

// Heads that were split off the features stay inside the rows, so that joining them is a view.
Tensor empty_as(const Tensor& like, int64_t lanes) {
  auto sizes = with_lanes(like, lanes);
  if (like.stride(2) >= like.stride(3)) return at::empty(sizes, at::kFloat);
  std::swap(sizes[2], sizes[3]);
  return at::empty(sizes, at::kFloat).transpose(2, 3);
}

struct Inputs {
  Inputs(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& added)
      : query(with_dense_rows(q)), key(with_dense_rows(k)), value(with_dense_rows(v)) {
    if (added.defined()) mask = with_dense_rows(added.expand({-1, -1, -1, -1, k.size(3)}));
  }
  simd::Scores scores(int64_t lanes, bool causal, double scale) const {
    return {lanes,         query.size(1),   query.size(2), key.size(2),
            query.size(3), key.size(3),     query.size(4), static_cast<float>(scale),
            causal,        heads_of(query), heads_of(key), heads_of(value),
            heads_of(mask)};
  }
  Tensor query, key, value, mask;
};

// The threads divide the heads of keys.
bool suits(const Tensor& key, int64_t lanes) {
  return has_fast_product(key) && keeps_threads_busy(lanes * key.size(1) * key.size(2));
}

}  // namespace

Tensors attention(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
                  bool causal, double scale) {
  const int64_t lanes = count_lanes({query, key, value, mask});
  if (!suits(key, lanes)) return {};
  const Inputs inputs(query, key, value, mask);
  const Tensor output = empty_as(query, lanes),
               logsumexp = at::empty(output.sizes().slice(0, 4), at::kFloat);
  simd::run(simd::Attention{inputs.scores(lanes, causal, scale), heads_of<float>(output),
                            heads_of<float>(logsumexp)});
  return {output, logsumexp};
}

Tensors attention_backward(const Tensor& grad, const Tensor& query, const Tensor& key,
                           const Tensor& value, const Tensor& mask, const Tensor& output,
                           const Tensor& logsumexp, bool causal, double scale) {
  const int64_t lanes = count_lanes({grad, query, key, value, mask, output, logsumexp});
  if (!suits(key, lanes)) return {};
  const Inputs inputs(query, key, value, mask);
  const Tensor seed = with_dense_rows(grad), result = with_dense_rows(output);
  const Tensors grads{empty_as(query, lanes), empty_as(key, lanes), empty_as(value, lanes)};
  simd::run(simd::AttentionBackward{
      inputs.scores(lanes, causal, scale), heads_of(seed), heads_of(result), heads_of(logsumexp),
      heads_of<float>(grads[0]), heads_of<float>(grads[1]), heads_of<float>(grads[2])});
  return grads;
}

}  // namespace batchrules::kernels
