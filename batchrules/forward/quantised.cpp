// The products of bitsandbytes with a weight of 4 bits, as in QLoRA. The library is not imported:
// the rules wait for it to define its operators.
#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

// (A [*, K], the weight, its shape, ...). B joins the rows of A.
void as_more_rows(Call& call) {
  const auto a = adapter::from_value<Batched>(call[0]);
  if (a.dim() == 0 || any_tensor(call.values().subspan(1), is_batched)) return call.stock();
  call[0] = a.batch_first().flatten(0, -2).contiguous();
  call.dispatch();
  const Tensor rows = call[0].toTensor();
  Shape sizes = concat({batch_size()}, a.sizes());
  sizes.back() = rows.sym_size(-1);
  call[0] = Batched::first(rows.reshape_symint(sizes)).wrap();
}

// Only the CPU's kernel takes more than one row.
void as_more_rows_on_cpu(Call& call) {
  call[0].toTensor().is_cpu() ? as_more_rows(call) : call.stock();
}

}  // namespace

RULES(rules) {
  rules.handle(Kind::kRule, as_more_rows, {"bitsandbytes::gemm_4bit"});
  rules.handle(Kind::kRule, as_more_rows_on_cpu, {"bitsandbytes::gemv_4bit"});
}

}  // namespace batchrules
