// The gradients of pooling and padding. Their kernels count the planes of one argument and walk
// the others as far, which under a folded batch would pair planes of different samples.
#include "batchrules/core/devices.h"
#include "batchrules/core/given_indices.h"
#include "batchrules/core/leading.h"

namespace batchrules {
namespace {

// grad [N, C, *O], self [N, C, *S] and perhaps, last of all, indices [N, C, *O] into a plane of
// `self`. N is optional. These are no probes, since the eager kernels would overrun too.
void check_planes(Call& call) {
  const std::string name = call.name();
  const int64_t spatial = name[name.find_first_of("123")] - '0';
  const Tensor grad = call[0].toTensor(), self = call[1].toTensor();
  const int64_t leading = self.dim() - spatial;
  RULE_CHECK(leading == 1 || leading == 2, "expected an input of ", spatial + 1, " or ",
             spatial + 2, " dimensions, but got ", self.dim());
  RULE_CHECK(grad.dim() == self.dim() &&
                 grad.sym_sizes().slice(0, leading) == self.sym_sizes().slice(0, leading),
             "a gradient of shape ", grad.sym_sizes(), " does not fit an input of shape ",
             self.sym_sizes());
  if (call.schema().arguments().back().name() != "indices") return;

  const Batched indices = Batched::unwrap(call.values().back().toTensor());
  RULE_CHECK(indices.dtype() == at::kLong && grad.sym_sizes().equals(indices.sizes()),
             "the indices must be int64, and have the gradient's shape");
  if (indices_are_trusted()) return;
  // Plain max pooling skips an index of -1.
  require_indices(indices.value, name.starts_with("aten::max_pool") ? -1 : 0,
                  product(self.sym_sizes().slice(leading)));
}

SymInt most_samples(Call& call) {
  const Tensor grad = call[0].toTensor(), self = call[1].toTensor();
  return int32_samples(self, self.sym_numel().max(grad.sym_numel()));
}

// PyTorch's rules fold B into the first dimension, which reflection_pad1d has as a side of a grid.
void by_pytorch(Call& call) {
  check_planes(call);
  const Tensor self = call[1].toTensor();
  const bool gridded = !self.is_cpu() && call.name() == "aten::reflection_pad1d_backward";
  const SymInt most = most_samples(call);
  in_batches_of(gridded ? most.min(how_many(self.sym_size(0), kGridSide)) : most, call,
                [](Call& each) { each.stock(); });
}

// The images and the channels are sides of the CUDA kernel's grid.
void fractional_max_pool(Call& call) {
  check_planes(call);
  in_batches_of(how_many(call[1].toTensor().sym_size(0), kGridSide), call, fold_into_first);
}

// PyTorch's rule copies channels-last indices into planes, and the kernel then copies them back.
void fold_max_pool2d(Call& call) {
  for (auto& value : call.values()) {
    value = map_tensors(value, [](const Tensor& each) { return Batched::unwrap(each).folded(); });
  }
  // The CUDA kernel reads the indices as if laid out like the input. The derivative views each
  // plane of them as a row, so on the CPU only those that it could not are copied.
  const Tensor self = call[1].toTensor(), indices = call.values().back().toTensor();
  call.values().back() = self.is_cpu() ? indices.flatten(-2).view_symint(indices.sym_sizes())
                                       : indices.contiguous(self.suggest_memory_format());
  call.dispatch();
  call[0] = Batched::unfolded(call[0].toTensor()).wrap();
}

void max_pool2d(Call& call) {
  check_planes(call);
  in_batches_of(most_samples(call), call, fold_max_pool2d);
}

}  // namespace

RULES(rules) {
  rules.handle(
      Kind::kRule, by_pytorch,
      {"max_pool3d_with_indices_backward", "adaptive_max_pool2d_backward",
       "adaptive_max_pool3d_backward", "avg_pool2d_backward", "avg_pool3d_backward",
       "_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward",
       "reflection_pad1d_backward", "reflection_pad2d_backward", "reflection_pad3d_backward",
       "replication_pad1d_backward", "replication_pad2d_backward", "replication_pad3d_backward"});
  rules.handle(Kind::kRule, max_pool2d, {"max_pool2d_with_indices_backward"});
  rules.handle(Kind::kRule, fractional_max_pool,
               {"fractional_max_pool2d_backward", "fractional_max_pool3d_backward"});
}

}  // namespace batchrules
