#include "batchrules/core/rules.h"

namespace batchrules {

namespace {

// (self, dims, ...). PyTorch's rule reads no dimensions as all of them.
void transform(Call& call) {
  if (!call[1].toListRef().empty()) return call.stock();
  call.finish({call[0].toTensor().clone()});
}

}  // namespace

RULES(rules) {
  rules.handle(Kind::kDecomposition, transform, {"_fft_c2c"});
  rules.composite({"stft", "stft.center", "istft", "fft_ihfft2", "fft_ihfftn"});
}

}  // namespace batchrules
