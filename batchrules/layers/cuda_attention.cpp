// The flash, efficient and cuDNN attention operators, forward and backward. B joins the batch of
// every tensor that has one; seeds and lengths belong to the whole call.
#include "batchrules/core/devices.h"
#include "batchrules/core/rules.h"
#include "batchrules/layers/attention.h"

namespace batchrules {
namespace {

// Seeds, offsets and cumulative lengths have at most one dimension.
bool has_batch(const Tensor& tensor) { return tensor.defined() && tensor.dim() >= 3; }

IValue& argument(Call& call, const char* name) {
  return call[*call.schema().argumentIndexWithName(name)];
}

bool drops(Call& call) { return argument(call, "dropout_p").toDouble() > 0; }

// The kernels need contiguous features, and a bias whose rows start at multiples of 8.
Tensor with_aligned_rows(const Tensor& tensor) {
  const auto strides = tensor.sym_strides();
  const auto aligned = [](const SymInt& stride) { return stride % 8 == 0; };
  if (strides.back() == 1 && aligned(tensor.sym_storage_offset()) &&
      std::all_of(strides.begin(), strides.end() - 1, aligned))
    return tensor;
  const SymInt width = tensor.sym_size(-1);
  if (width % 8 == 0) return tensor.clone(at::MemoryFormat::Contiguous);
  return at::constant_pad_nd_symint(tensor, {0, 8 - width % 8})
      .contiguous()
      .slice_symint(-1, 0, width);
}

// Efficient attention's backward kernel takes for granted that the output is [N, T, H, E] in
// memory, as the forward kernels leave it.
Tensor as_left_by_forward(const Tensor& output) {
  return with_aligned_rows(output.transpose(1, 2).contiguous()).transpose(1, 2);
}

void fold_all(Call& call) {
  const SymInt batch = argument(call, "query").toTensor().sym_size(0);
  const bool efficient = call.name().find("efficient") != std::string::npos;
  const auto& names = call.schema().arguments();
  for (size_t i = 0; i < names.size(); ++i) {
    if (!call[i].isTensor() || !call[i].toTensor().defined()) continue;
    const Batched given = Batched::unwrap(call[i].toTensor());
    const bool is_bias = names[i].name() == "attn_bias",
               is_logsumexp = names[i].name() == "logsumexp";
    if (!is_bias && given.dim() < 3) {
      call[i] = given.batched() ? given.batch_first().select(0, 0)
                                : given.value;  // Unread without dropout.
      continue;
    }
    Tensor lanes = given.aligned(is_bias ? 4 : 0);
    while (!given.batched() && lanes.dim() <= (is_bias ? 4 : given.dim()))
      lanes = lanes.unsqueeze(0);
    RULE_CHECK(lanes.sym_size(1) == batch || (is_bias && lanes.sym_size(1) == 1), names[i].name(),
               " does not have the query's batch size");
    const Tensor folded =
        lanes.expand_symint(concat({batch_size(), batch}, lanes.sym_sizes().slice(2)))
            .flatten(0, 1);
    call[i] = is_logsumexp                            ? folded.contiguous()
              : efficient && names[i].name() == "out" ? as_left_by_forward(folded)
                                                      : with_aligned_rows(folded);
  }
  call.dispatch();
  for (auto& result : call.values()) {
    if (result.isTensor() && has_batch(result.toTensor()))
      result = Batched::unfolded(result.toTensor()).wrap();
  }
}

// The batch is a side of the kernels' grids. One seed cannot replay the dropout of several calls.
void fold_batch(Call& call) {
  const Tensor query = argument(call, "query").toTensor();
  RULE_CHECK(query.dim() == 4, "expected inputs of shape [N, H, T, E]");
  const SymInt most = how_many(query.sym_size(0), kGridSide);
  RULE_CHECK(!drops(call) || batch_size() <= most,
             "with dropout this kernel takes a batch of at most ", kGridSide,
             " over all samples. Pass vmap a chunk_size of at most ", most, ".");
  in_batches_of(most, call, fold_all);
}

void forward(Call& call) {
  // A batched tensor never says that it requires grad, so the caller may have thought this
  // unneeded.
  if (const auto index = call.schema().argumentIndexWithName("compute_log_sumexp");
      index && at::GradMode::is_enabled()) {
    const auto recorded = [](const Tensor& each) {
      return Batched::unwrap(each).value.requires_grad() || innermost_value(each).requires_grad();
    };
    if (any_tensor(call.values(), recorded)) call[*index] = true;
  }
  fold_batch(call);
}

// One kernel call draws other noise for each item of its batch.
void draw_by_sample(Call& call) {
  if (drops(call)) {
    RULE_CHECK(randomness() == Randomness::kDifferent,
               "dropout in this kernel needs vmap's randomness=\"different\". For \"same\", call "
               "torch.nn.functional.scaled_dot_product_attention.");
    call[0] = Batched::first(Batched::unwrap(call[0].toTensor()).expanded()).wrap();
  }
  // The rule sees the call only if something is batched, which may have just changed.
  auto keys = c10::impl::tls_local_dispatch_key_set();
  keys.excluded_ = keys.excluded_.remove(c10::DispatchKey::FuncTorchBatched);
  const c10::impl::ForceDispatchKeyGuard to_the_rule(keys);
  call.dispatch();
}

// The seed replays the dropout only of a call that was folded in the same way.
void backward(Call& call) {
  const auto own_seed = [](const Tensor& each) { return !has_batch(each) && is_batched(each); };
  const bool same_fold =
      is_batched(argument(call, "out").toTensor()) && !any_tensor(call.values(), own_seed);
  drops(call) && !same_fold ? call.stock() : fold_batch(call);
}

// The backward operators have no derivative. Where autograd outside the transforms records them, as
// it does if parameters are not detached, their results get that of the math form. So the scores
// are only ever held if a second derivative is really taken.
void with_derivative(Call& call) {
  const auto recorded = [](const Tensor& each) { return innermost_value(each).requires_grad(); };
  const auto tensor = [&](const char* name) {
    const auto index = call.schema().argumentIndexWithName(name);
    return index ? adapter::from_value<Tensor>(call[*index]) : Tensor();
  };
  const Tensor grad = call[0].toTensor(), query = tensor("query"), key = tensor("key"),
               bias = tensor("attn_bias");
  const bool causal = argument(call, "is_causal").toBool();
  if (!at::GradMode::is_enabled() || !any_tensor(call.values(), recorded) || drops(call) ||
      !grad.defined() || query.dim() != 4 ||
      (bias.defined() && (bias.requires_grad() || recorded(bias))) ||
      (causal &&
       query.sym_size(2) != key.sym_size(2))) {  // The kernels align such masks differently.
    return call.stock();
  }
  const auto scale = argument(call, "scale").toOptional<double>();
  const Heads heads{query, key, tensor("value"), bias, causal, attention_scale(query, scale)};
  for (auto& value : call.values()) {
    value = map_tensors(value, [](const Tensor& each) { return each.detach(); });
  }
  if (const auto index = call.schema().argumentIndexWithName("grad_input_mask")) {
    call[*index] = c10::List<bool>({true, true, true, false});
  }
  call.stock();
  const Attention<> grads =
      heads.differentiable(grad, {call[0].toTensor(), call[1].toTensor(), call[2].toTensor()});
  std::tie(call[0], call[1], call[2]) = std::tuple(grads.query, grads.key, grads.value);
}

}  // namespace

RULES(rules) {
  const auto forwards = {"_scaled_dot_product_flash_attention",
                         "_scaled_dot_product_efficient_attention",
                         "_scaled_dot_product_cudnn_attention"};
  rules.handle(Kind::kRule, forward, forwards);
  rules.handle(Kind::kRandom, draw_by_sample, forwards);
  const auto backwards = {"_scaled_dot_product_flash_attention_backward",
                          "_scaled_dot_product_efficient_attention_backward",
                          "_scaled_dot_product_cudnn_attention_backward"};
  rules.handle(Kind::kRule, backward, backwards);
  rules.handle(Kind::kRewrite, with_derivative, backwards);
}

}  // namespace batchrules
