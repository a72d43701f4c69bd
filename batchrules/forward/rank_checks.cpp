// PyTorch's rules for these are right, except where the batch dimension passes for one of the
// sample's own and defeats a check of its shape.
#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

void triangle(Call& call) {
  RULE_EXPECT(call[0].toTensor().dim() >= 2, "the input must have at least two dimensions");
  call.stock();
}

// (self, pad, value)
void constant_pad(Call& call) {
  RULE_EXPECT(std::ssize(call[1].toListRef()) <= 2 * call[0].toTensor().dim(),
              "there is padding for more dimensions than the input has");
  call.stock();
}

// A sample without dimensions has nothing to move.
void reorder(Call& call) {
  const Batched self = Batched::unwrap(call[0].toTensor());
  if (self.dim() > 0) return call.stock();
  call.probe();
  call.finish({self.like(self.value.clone()).wrap()});
}

// (grad, output_size, input_size, ...)
void upsample_backward(Call& call) {
  const Tensor& grad = call[0].toTensor();
  const auto input_size = adapter::from_value<Shape>(call[2]);
  RULE_EXPECT(grad.dim() > 0 && !input_size.empty() && grad.sym_size(0) == input_size[0],
              "the gradient must have the input's first dimension");
  call.stock();
}

}  // namespace

RULES(rules) {
  rules.handle(Kind::kRule, triangle, {"tril", "triu"});
  rules.handle(Kind::kRule, constant_pad, {"constant_pad_nd"});
  rules.handle(Kind::kRule, reorder, {"roll", "flip"});
  rules.handle(
      Kind::kRule, upsample_backward,
      {"upsample_nearest1d_backward", "upsample_nearest2d_backward", "upsample_nearest3d_backward",
       "upsample_linear1d_backward", "upsample_bilinear2d_backward", "upsample_bicubic2d_backward",
       "upsample_trilinear3d_backward", "_upsample_bilinear2d_aa_backward",
       "_upsample_bicubic2d_aa_backward"});
}

}  // namespace batchrules
