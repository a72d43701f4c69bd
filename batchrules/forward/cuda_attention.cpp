// The flash, efficient and cuDNN attention operators, forward and backward. B joins the batch of
// every tensor that has one; seeds and lengths belong to the whole call.
#include "batchrules/core/rules.h"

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
  if (strides.back() == 1 && std::all_of(strides.begin(), strides.end() - 1, aligned))
    return tensor;
  const SymInt width = tensor.sym_size(-1);
  if (width % 8 == 0) return tensor.clone(at::MemoryFormat::Contiguous);
  return at::constant_pad_nd_symint(tensor, {0, 8 - width % 8})
      .contiguous()
      .slice_symint(-1, 0, width);
}

void fold_batch(Call& call) {
  const Tensor query = argument(call, "query").toTensor();
  RULE_CHECK(query.dim() == 4, "expected inputs of shape [N, H, T, E]");
  const SymInt batch = query.sym_size(0);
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
    call[i] = is_logsumexp ? folded.contiguous() : with_aligned_rows(folded);
  }
  call.dispatch();
  for (auto& result : call.values()) {
    if (result.isTensor() && has_batch(result.toTensor()))
      result = Batched::unfolded(result.toTensor()).wrap();
  }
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

}  // namespace

RULES(rules) {
  const auto forwards = {"_scaled_dot_product_flash_attention",
                         "_scaled_dot_product_efficient_attention",
                         "_scaled_dot_product_cudnn_attention"};
  rules.handle(Kind::kRule, forward, forwards);
  rules.handle(Kind::kRandom, draw_by_sample, forwards);
  rules.handle(Kind::kRule, backward,
               {"_scaled_dot_product_flash_attention_backward",
                "_scaled_dot_product_efficient_attention_backward",
                "_scaled_dot_product_cudnn_attention_backward"});
}

}  // namespace batchrules
