// Index operators whose derivative formulas read values, which vmap refuses.
#include "batchrules/forward/index.h"

#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

bool under_grad(uint64_t levels) { return levels != 0 && count_transforms(Transform::kGrad) > 0; }

// The derivative of the value would look for the unique indices.
std::optional<Tensor> index_fill(const Tensor& self, int64_t dim, const Tensor& index,
                                 const Tensor& value) {
  if (!under_grad(batch_levels(index))) return std::nullopt;
  return fill_by_mask(self, dim, index, value);
}

// The product of the factors that `index` sends to each element of a tensor like `self`. Its value
// is PyTorch's, and its derivatives come from sums. The first two are exact at zeros too.
Tensor scattered_product(const Tensor& self, int64_t dim, const Tensor& index,
                         const Tensor& factors) {
  const auto sum = [&](const Tensor& terms) {
    return at::zeros_symint(self.sym_sizes(), terms.options()).scatter_add(dim, index, terms);
  };
  const Tensor is_zero = factors.eq(0);
  const ModeGuard as_pytorch(Mode::kNoRewrites);
  const Tensor value =
      at::ones_symint(self.sym_sizes(), self.options())
          .scatter_reduce(dim, index, factors.detach().masked_fill(is_zero, 1), "prod");

  const Tensor regular = factors.masked_fill(is_zero | ~factors.isfinite(), 1);
  const Tensor one = sum((regular / regular.detach()).log()).exp();

  // The product of the factors that are zero: a, or ab = ((a + b)^2 - a^2 - b^2) / 2.
  const Tensor zeros = factors.masked_fill(~is_zero, 0), count = sum(is_zero.to(at::kLong));
  const Tensor single = sum(zeros), pair = (single.square() - sum(zeros.square())) / 2;
  return value * one * (count.eq(0) + count.eq(1) * single + count.eq(2) * pair);
}

bool is_batched_product(const Tensor& self, const Tensor& index, const Tensor& source,
                        const std::string& reduce) {
  return reduce == "prod" && self.is_floating_point() && source.dtype() == self.dtype() &&
         under_grad(batch_levels(self) | batch_levels(index) | batch_levels(source));
}

// The derivative of "prod" asks whether any element received two zeros.
std::optional<Tensor> scatter_reduce(const Tensor& self, int64_t dim, const Tensor& index,
                                     const Tensor& source, const std::string& reduce,
                                     bool include_self) {
  if (!is_batched_product(self, index, source, reduce)) return std::nullopt;
  return (include_self ? self.contiguous() : self.scatter(dim, index, 1)) *
         scattered_product(self, dim, index, source);
}

std::optional<Tensor> index_reduce(const Tensor& self, int64_t dim, const Tensor& index,
                                   const Tensor& source, const std::string& reduce,
                                   bool include_self) {
  if (!is_batched_product(self, index, source, reduce)) return std::nullopt;
  Call::current().probe();
  Shape shape(source.dim(), 1);
  if (source.dim() > 0) shape[c10::maybe_wrap_dim(dim, source.dim())] = index.sym_numel();
  const Tensor places = cast(index, at::kLong).reshape_symint(shape).expand_as(source);
  return scatter_reduce(self, dim, places, source, reduce, include_self);
}

// The in-place form of one of the above.
template <auto function>
void in_place(Call& call) {
  Stack arguments(call.values().begin(), call.values().end());
  const Tensor self = call[0].toTensor();
  const bool rewritten =
      call.name().starts_with("aten::index_fill")
          ? under_grad(batch_levels(call[2].toTensor()))
          : is_batched_product(self, call[2].toTensor(), call[3].toTensor(), call[4].toStringRef());
  if (!rewritten) return call.stock();
  arguments[0] = self.clone();  // The derivative needs the old values.
  call.finish({self.copy_(*adapter::invoke(function, arguments))});
}

}  // namespace

RULES(rules) {
  rules.rewrite<index_fill>("index_fill.int_Tensor");
  rules.rewrite<scatter_reduce>("scatter_reduce.two");
  rules.rewrite<index_reduce>("index_reduce");
  rules.handle(Kind::kRewrite, in_place<index_fill>, {"index_fill_.int_Tensor"});
  rules.handle(Kind::kRewrite, in_place<scatter_reduce>, {"scatter_reduce_.two"});
  rules.handle(Kind::kRewrite, in_place<index_reduce>, {"index_reduce_"});
}

}  // namespace batchrules
