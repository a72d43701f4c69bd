// The inference paths of nn.MultiheadAttention and nn.TransformerEncoderLayer, as their layers.
#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

struct Affine {
  Tensor weight, bias;
};

// Any nonzero hides a key. The kinds are [T, T], [N, T] for padding, and [N, H, T, T].
Tensor hidden_keys(const Tensor& mask, std::optional<int64_t> kind, const Tensor& scores) {
  RULE_CHECK(kind && *kind >= 0 && *kind <= 2, "a mask needs a mask_type of 0, 1 or 2");
  const auto sizes = scores.sym_sizes();
  const Shape expected = mask.dim() != 2 ? sizes.vec() : Shape{sizes[*kind == 1 ? 0 : 2], sizes[3]};
  RULE_EXPECT(mask.sym_sizes() == c10::SymIntArrayRef(expected),
              "the mask does not have the shape of its type");
  return (mask.dim() == 2 && *kind == 1 ? mask.unsqueeze(1).unsqueeze(1) : mask) != 0;
}

// [N, T, D] -> the output, and the weights [N, H, T, T] if they are wanted.
std::tuple<Tensor, Tensor> attend(const Tensors& inputs, int64_t width, int64_t heads,
                                  const Affine& in, const Affine& out, const Tensor& mask,
                                  std::optional<int64_t> mask_kind, bool wants_weights) {
  const Tensor& query = inputs[0];
  RULE_CHECK(heads > 0 && width % heads == 0, "num_heads must divide embed_dim");
  RULE_EXPECT(query.dim() == 3 && query.sym_size(2) == width &&
                  inputs[1].sym_sizes() == query.sym_sizes() &&
                  inputs[2].sym_sizes() == query.sym_sizes() && in.weight.dim() == 2 &&
                  in.weight.sym_size(0) == 3 * width,
              "expected inputs of one shape [N, T, embed_dim] and a qkv_weight of [3 * embed_dim, "
              "embed_dim]");
  Tensors qkv;
  for (int64_t i = 0; i < 3; ++i) {
    const Tensor projected = at::linear(inputs[i], in.weight.narrow(0, i * width, width),
                                        in.bias.narrow(0, i * width, width));
    qkv.push_back(projected.unflatten(2, {heads, width / heads}).transpose(1, 2));
  }
  Tensor mixed, weights;
  if (mask.defined() || wants_weights) {  // Here a query that sees no key gives NaN.
    Tensor scores =
        at::matmul(qkv[0] / std::sqrt(static_cast<double>(width / heads)), qkv[1].transpose(2, 3));
    if (mask.defined())
      scores = scores.masked_fill(hidden_keys(mask, mask_kind, scores),
                                  -std::numeric_limits<double>::infinity());
    weights = scores.softmax(3);
    mixed = at::matmul(weights, qkv[2]);
  } else {
    mixed = at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2]);
  }
  return {at::linear(mixed.transpose(1, 2).flatten(2), out.weight, out.bias),
          wants_weights ? weights : Tensor()};
}

std::tuple<Tensor, Tensor> multi_head_attention(const Tensor& query, const Tensor& key,
                                                const Tensor& value, int64_t width, int64_t heads,
                                                const Tensor& in_weight, const Tensor& in_bias,
                                                const Tensor& out_weight, const Tensor& out_bias,
                                                const Tensor& mask, bool wants_weights,
                                                bool averaged, std::optional<int64_t> mask_kind) {
  const auto [output, weights] = attend({query, key, value}, width, heads, {in_weight, in_bias},
                                        {out_weight, out_bias}, mask, mask_kind, wants_weights);
  return {output, wants_weights && averaged ? weights.mean(1) : weights};
}

void encoder_layer(Call& call) {
  const auto affine = [&](size_t index) {
    return Affine{call[index].toTensor(), call[index + 1].toTensor()};
  };
  const int64_t width = call[1].toInt();
  const bool gelu = call[7].toBool(), norm_first = call[8].toBool();
  const auto attention = [&](const Tensor& x) {
    return std::get<0>(attend({x, x, x}, width, call[2].toInt(), affine(3), affine(5),
                              adapter::from_value<Tensor>(call[18]), call[19].toOptional<int64_t>(),
                              false));
  };
  const auto feed_forward = [&](const Tensor& x) {
    const Tensor hidden = at::linear(x, affine(14).weight, affine(14).bias);
    return at::linear(gelu ? at::gelu(hidden) : hidden.relu(), affine(16).weight, affine(16).bias);
  };
  const auto residual = [&](const Tensor& x, const auto& layer, const Affine& scale) {
    const auto norm = [&](const Tensor& y) {
      return at::layer_norm(y, {width}, scale.weight, scale.bias, call[9].toDouble());
    };
    // PyTorch adds in place, so under autocast the sum has the layer's dtype.
    const Tensor y = layer(norm_first ? norm(x) : x), sum = cast(x + y, y.scalar_type());
    return norm_first ? sum : norm(sum);
  };
  call.finish(
      {residual(residual(call[0].toTensor(), attention, affine(10)), feed_forward, affine(12))});
}

}  // namespace

RULES(rules) {
  rules.rewrite<multi_head_attention>("_native_multi_head_attention");
  rules.handle(Kind::kRewrite, encoder_layer, {"_transformer_encoder_layer_fwd"});
}

}  // namespace batchrules
