// Connectionist temporal classification. Lengths may differ between samples.
#include "batchrules/forward/ctc.h"

#include "batchrules/core/empty_batch.h"
#include "batchrules/core/rules.h"
#include "batchrules/core/sample_values.h"

namespace batchrules {
namespace {

SymInt count_lengths(const IValue& lengths) {
  return lengths.isTensor() ? lengths.toTensor().sym_numel() : SymInt(lengths.toListRef().size());
}

// at::tensor cannot fill a tensor that a transform wraps.
Tensor plain_tensor(const Dims& lengths) {
  Tensor result;
  without_transforms([&] { result = at::tensor(lengths, at::kLong); });
  return result;
}

// N lengths, in a list or in a tensor of any shape -> B * N of them.
IValue fold_lengths(const IValue& lengths) {
  if (lengths.isTensor()) return Batched::unwrap(lengths.toTensor()).expanded().flatten();
  const Dims one = lengths.toIntVector();
  Dims all;
  for (int64_t i = 0; i < batch_size(); ++i) all.insert(all.end(), one.begin(), one.end());
  return all;
}

// The kernels do not check labels, and a bad one would reach a neighbour's probabilities.
// Targets are padded [B * N, S], or concatenated [B * S].
void check_targets(const Tensor& targets, const IValue& given, const SymInt& classes) {
  const Tensor lengths = given.isTensor() ? given.toTensor() : plain_tensor(given.toIntVector());
  Tensor valid = targets.ge(0) & targets.lt(classes);
  if (targets.dim() == 2) {
    const Tensor places = at::arange(targets.sym_size(1), targets.options().dtype(at::kLong));
    valid = valid | places.ge(lengths.to(targets.device()).unsqueeze(1));
  } else {
    require_all(Batched::unfolded(lengths).value.sum(1).eq(targets.sym_size(0) / batch_size()),
                "target_lengths must add up to the number of concatenated targets");
  }
  require_all(valid, c10::str("a target is out of range [0, ", classes, ")"));
}

void ctc_loss(Call& call) {
  fold_sequences(call);
  call.dispatch();
  for (auto& result : call.values()) result = Batched::unfolded(result.toTensor()).wrap();
}

// PyTorch's definition calls at::tensor for the mean, and so fails under grad.
std::optional<Tensor> with_listed_lengths(const Tensor& log_probs, const Tensor& targets,
                                          const Dims& input_lengths, const Dims& target_lengths,
                                          int64_t blank, int64_t reduction, bool zero_infinity) {
  if (count_transforms(Transform::kGrad) == 0 || reduction != at::Reduction::Mean)
    return std::nullopt;
  const Tensor losses = at::ctc_loss(log_probs, targets, input_lengths, target_lengths, blank,
                                     at::Reduction::None, zero_infinity);
  return (losses / plain_tensor(target_lengths).clamp_min(1).to(losses.options())).mean();
}

// The vendors' kernels are chosen by reading the lengths. The native one takes any.
bool use_vendor_kernel() { return false; }

}  // namespace

void fold_sequences(Call& call) {
  const size_t first = *call.schema().argumentIndexWithName("log_probs");
  const Tensor log_probs = call[first].toTensor(), targets = call[first + 1].toTensor();
  RULE_EXPECT(log_probs.dim() == 3, "log_probs must have 3 dimensions");
  const SymInt count = log_probs.sym_size(1);
  RULE_EXPECT(targets.dim() == 1 || (targets.dim() == 2 && targets.sym_size(0) == count),
              "targets must be concatenated, or have a row for each sequence");
  RULE_EXPECT(count_lengths(call[first + 2]) == count && count_lengths(call[first + 3]) == count,
              "there must be one input length and one target length for each sequence");
  for (size_t i = 0; i < call.values().size(); ++i) {
    if (i == first + 2 || i == first + 3) {
      call[i] = fold_lengths(call[i]);
    } else if (call[i].isTensor()) {
      call[i] = Batched::unwrap(call[i].toTensor()).folded(i == first ? 1 : 0);
    }
  }
  // A stand-in's lengths are zero, which concatenated targets would contradict.
  if (on_stand_in() && targets.dim() == 1)
    call[first + 1] = call[first + 1].toTensor().expand_symint({count, -1});
  call[first + 1] = call[first + 1].toTensor().contiguous();  // The kernel ignores its stride.
  check_targets(call[first + 1].toTensor(), call[first + 3], log_probs.sym_size(2));
}

RULES(rules) {
  rules.composite({"ctc_loss.IntList", "ctc_loss.Tensor"});
  rules.rewrite<with_listed_lengths>("ctc_loss.IntList");
  rules.handle(Kind::kRule, ctc_loss, {"_ctc_loss", "_ctc_loss.Tensor"});
  rules.add<use_vendor_kernel>("_use_cudnn_ctc_loss", "_use_cudnn_ctc_loss.Tensor",
                               "_use_miopen_ctc_loss", "_use_miopen_ctc_loss.Tensor");
}

}  // namespace batchrules
