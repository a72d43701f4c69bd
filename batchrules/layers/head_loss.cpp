// A linear layer and its cross entropy, a few tokens at a time: the chunked linear_cross_entropy.
// The logits of all tokens are never held. PyTorch's own rule calls the operator once a sample.
#include <ATen/OpMathType.h>

#include "batchrules/core/rules.h"
#include "batchrules/core/tensor_cores.h"
#include "batchrules/layers/linear.h"

namespace batchrules {

// [N, H], [V, H], [V] and [N]. runner/factors.cpp reads these two records by position.
template <class T = Tensor>
struct Head {
  T x{}, weight{}, bias{}, target{};
};

// For each token. The slope is the gradient of its loss by its x, [N, H], and the miss that
// by its target's logit.
template <class T = Tensor>
struct Scored {
  T loss{}, slope{}, logsumexp{}, miss{};
};

namespace {

ScalarType wide_of(const Tensor& tensor) { return at::toOpMathType(tensor.scalar_type()); }

// Only CUDA multiplies 16 bits into float32. It refuses float16 if that may be summed in float16,
// and bfloat16 on older cards. The operands are then widened, as they are in arithmetic.py.
ScalarType operand_dtype(const Tensor& x) {
  const bool narrow = x.scalar_type() == at::kHalf
                          ? x.is_cuda() && !at::globalContext().allowFP16AccumulationCuBLAS()
                          : is_on_ampere_or_later(x);
  return narrow ? x.scalar_type() : wide_of(x);
}

// [L, M, K] x [L or 1, K, N], in at least float32.
Tensor wide_product(const Tensor& a, const Tensor& b) {
  const Tensor rows = cast(a, b.scalar_type());
  if (b.scalar_type() == wide_of(b)) return portable_product(rows, b, {});
  if (b.sym_size(0) != 1) return at::bmm(rows, b, at::kFloat);
  return at::mm(rows.flatten(0, 1), one_lane(b), at::kFloat)
      .unflatten_symint(0, a.sym_sizes().slice(0, 2));
}

// Cuts the tokens of all lanes, so that the logits of a piece take about as much memory as x.
class Pieces {
 public:
  Pieces(const Head<>& head, const SymInt& lanes, int64_t least)
      : head_{expand_lanes(head.x, lanes), cast(head.weight, operand_dtype(head.x)), head.bias,
              expand_lanes(head.target, lanes).unsqueeze(2)} {
    const SymInt rows = (2 * head_.x.sym_numel() / head.weight.sym_size(1)).max(least);
    step_ = (rows / lanes).max(1).guard_int(__FILE__, __LINE__);
  }

  bool next() { return (start_ = start_ ? *start_ + step_ : 0) < head_.x.size(1); }
  Tensor of(const Tensor& tokens) const { return tokens.slice(1, *start_, *start_ + step_); }
  Tensor x() const { return cast(of(head_.x), head_.weight.scalar_type()); }
  Tensor target() const { return of(head_.target); }
  const Tensor& weight() const { return head_.weight; }

  Tensor logits() const {
    const Tensor product = wide_product(x(), head_.weight.mT());
    return head_.bias.defined() ? product.add_(head_.bias.unsqueeze(1)) : product;
  }
  // The gradient by the logits, in place of the probabilities.
  Tensor errors(const Tensor& chances) const {
    return chances.scatter_add_(2, target(), at::full_like(target(), -1, chances.options()));
  }

 private:
  Head<> head_;
  int64_t step_;
  std::optional<int64_t> start_;
};

Scored<> portable(const Head<>& head, int64_t least, bool sloped) {
  Tensors losses, picked, slopes;
  for (Pieces piece(head, count_lanes(listed(head)), least); piece.next();) {
    Tensor scores = piece.logits();
    picked.push_back(scores.gather(2, piece.target()));
    scores = scores.log_softmax(2);
    losses.push_back(scores.gather(2, piece.target()));
    if (sloped) slopes.push_back(wide_product(piece.errors(scores.exp_()), piece.weight()));
  }
  const Tensor loss = at::cat(losses, 1).squeeze(2).neg();
  return {loss, sloped ? at::cat(slopes, 1) : Tensor(), at::cat(picked, 1).squeeze(2) + loss,
          loss.neg().expm1()};
}

Scored<> primitive(const Head<>& head) {
  const SymInt lanes = count_lanes(listed(head));
  const auto wide = [&](const Tensor& each) { return cast(each, wide_of(head.x)); };
  Tensor logits = portable_product(expand_lanes(wide(head.x), lanes), wide(head.weight).mT(), {});
  if (head.bias.defined()) logits = logits + head.bias.unsqueeze(1);
  const Tensor target = expand_lanes(head.target, lanes).unsqueeze(2);
  const Tensor score = logits.log_softmax(2).gather(2, target).squeeze(2);
  return {-score, {}, logits.logsumexp(2), score.expm1()};
}

Tensors portable_backward(const Tensor& grad, const Head<>& head, const Tensor& slope,
                          int64_t least, Head<bool> wanted) {
  const SymInt lanes = count_lanes({grad, head.x, head.weight, head.bias, head.target});
  const Tensor seeds = grad.unsqueeze(2);
  const bool finds_x = wanted.x && !slope.defined();
  const auto add = [](Tensor& sum, const Tensor& term) {
    sum = sum.defined() ? sum.add_(term) : term;
  };
  Head<> grads;
  Tensors rows;
  if (finds_x || wanted.weight || wanted.bias) {
    for (Pieces piece(head, lanes, least); piece.next();) {
      const Tensor errors = piece.errors(piece.logits().softmax(2)).mul_(piece.of(seeds));
      if (finds_x) rows.push_back(wide_product(errors, piece.weight()));
      if (wanted.bias) add(grads.bias, errors.sum(1));
      if (!wanted.weight) continue;
      if (grads.weight.defined() && piece.weight().scalar_type() == errors.scalar_type()) {
        grads.weight.baddbmm_(errors.mT(), piece.x());
      } else {
        add(grads.weight, wide_product(errors.mT(), piece.x()));
      }
    }
  }
  if (wanted.x) grads.x = finds_x ? at::cat(rows, 1) : slope * seeds;
  const ScalarType dtype = head.x.scalar_type();
  return {cast(grads.x, dtype), cast(grads.weight, dtype), cast(grads.bias, dtype)};
}

Tensors primitive_backward(const Tensor& grad, const Head<>& head, const Tensor& /*slope*/,
                           int64_t /*least*/, Head<bool> wanted) {
  const SymInt lanes = count_lanes({grad, head.x, head.weight, head.bias, head.target});
  const auto score = [&](const Tensors& x) {
    return Tensors{primitive({x[0], x[1], x[2], head.target}).loss};
  };
  const Tensors inputs{expand_lanes(head.x, lanes), expand_lanes(head.weight, lanes),
                       expand_lanes(head.bias, lanes)};
  return pull_back(score, inputs, {wanted.x, wanted.weight, wanted.bias},
                   {expand_lanes(grad, lanes)});
}

const Fused backward({.name = "head_loss_backward",
                      .arguments = "Tensor grad, Tensor x, Tensor weight, Tensor? bias, "
                                   "Tensor target, Tensor? slope, int least, int wanted",
                      .outputs = 3,
                      .portable = Fused::typed<portable_backward>,
                      .primitive = Fused::typed<primitive_backward>});

Tensors derivative(const Saved<Head, Scored>& saved) {
  static const Dims marks = Rows::of(Head<int64_t>{0, Rows::kParameter, Rows::kParameter, 0});
  static const Rows rows{{0, marks[0], marks[1], marks[2], marks[3], 0}, marks};
  return saved.call_pooled(backward, rows, saved.grads.loss, saved.inputs, saved.outputs.slope,
                           saved.option<int64_t>("least"), saved.needs);
}

const Fused forward(
    {.name = "head_loss",
     .arguments = "Tensor x, Tensor weight, Tensor? bias, Tensor target, int least, bool sloped",
     .outputs = 4,
     .differentiable = 1,
     .portable = Fused::typed<portable>,
     .primitive = Fused::typed<primitive>,
     .derivative = Fused::derived<derivative>,
     .keeps_outputs = mask_of(Scored<bool>{.slope = true, .logsumexp = true, .miss = true})});

// The two operators share these arguments.
Tensor linear_cross_entropy(Call& call, int64_t reduction) {
  const auto option = [&](const char* name) {
    return call[call.schema().argumentIndexWithName(name).value()];
  };
  const auto tensor = [&](size_t i) { return adapter::from_value<Tensor>(call[i]); };
  const Tensor x = tensor(0), weight = tensor(1), target = tensor(2), bias = tensor(3),
               classes = tensor(4);
  const SymInt ignored = option("ignore_index").toSymInt();
  const int64_t least = option("batch_chunk_size").toSymInt().guard_int(__FILE__, __LINE__);
  const ScalarType dtype = x.scalar_type(), wide = wide_of(x),
                   summed = option("acc_dtype").toScalarType();
  RULE_EXPECT(x.dim() == 2 && weight.dim() == 2 && x.sym_size(1) == weight.sym_size(1) &&
                  (!bias.defined() || bias.sym_sizes() == weight.sym_sizes().slice(0, 1)),
              "expected an input [N, H], a weight [V, H] and a bias [V]");
  RULE_EXPECT(x.is_floating_point() && (summed == dtype || summed == wide) && least > 0,
              "expected a floating input, an acc_dtype that suits it, and a chunk size");
  const bool plain = weight.scalar_type() == dtype && target.scalar_type() == at::kLong &&
                     target.sym_sizes() == x.sym_sizes().slice(0, 1) &&
                     (!classes.defined() || classes.sym_sizes() == weight.sym_sizes().slice(0, 1));
  if (!plain) call.probe();

  // Probabilities are as large as the logits, so there is nothing to save.
  if (target.is_floating_point() || x.sym_numel() == 0 || weight.sym_numel() == 0) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Tensor logits = at::linear(cast(x, wide), cast(weight, wide), cast(bias, wide));
    return cast(at::cross_entropy_loss_symint(
                    logits, target.is_floating_point() ? cast(target, wide) : target,
                    cast(classes, wide), reduction, target.is_floating_point() ? -100 : ignored),
                dtype);
  }
  const Tensor counted = target != Scalar(ignored), known = target * counted;
  Tensor shares = cast(counted, wide);
  if (classes.defined()) shares = shares * cast(classes.detach(), wide).index_select(0, known);
  const bool sloped = at::GradMode::is_enabled() && recording_levels(x) != 0;
  Tensor loss =
      forward(x, cast(weight, dtype), cast(bias, dtype), known, least, sloped)[0] * shares;
  if (reduction != at::Reduction::None) loss = loss.sum();
  return cast(reduction == at::Reduction::Mean ? loss / shares.sum() : loss, dtype);
}

void unreduced(Call& call) { call.finish({linear_cross_entropy(call, at::Reduction::None)}); }

// Its other results are the gradients, for PyTorch's own derivative alone.
void reduced(Call& call) {
  const std::string reduction = call[5].toStringRef();
  RULE_EXPECT((reduction == "mean" || reduction == "sum") && call[7].toDouble() == 0,
              "expected a mean or a sum, and no label smoothing");
  const auto options = call[0].toTensor().options();
  call.finish(
      {linear_cross_entropy(call, reduction == "sum" ? at::Reduction::Sum : at::Reduction::Mean),
       at::empty({0, 0}, options), at::empty({0, 0}, options), at::empty({0}, options)});
}

}  // namespace

RULES(rules) {
  rules.handle(Kind::kRewrite, reduced, {"torch_nn::_linear_cross_entropy_batch_chunked"});
  rules.handle(Kind::kRewrite, unreduced,
               {"torch_nn::_linear_cross_entropy_batch_chunked_no_reduction"});
}

}  // namespace batchrules
