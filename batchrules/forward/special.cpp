// Special functions, and the derivatives of reparameterised draws.
#include "batchrules/core/pointwise.h"

namespace batchrules {

RULES(rules) {
  pointwise(rules, {"special_airy_ai", "special_log_ndtr", "_conj_physical"});
  pointwise(rules, {"_standard_gamma_grad", "_dirichlet_grad"}, {.expands = true});
  for (const std::string family :
       {"chebyshev_polynomial_t", "chebyshev_polynomial_u", "chebyshev_polynomial_v",
        "chebyshev_polynomial_w", "shifted_chebyshev_polynomial_t",
        "shifted_chebyshev_polynomial_u", "shifted_chebyshev_polynomial_v",
        "shifted_chebyshev_polynomial_w", "hermite_polynomial_h", "hermite_polynomial_he",
        "laguerre_polynomial_l", "legendre_polynomial_p"}) {
    for (const char* overload : {"", ".x_scalar", ".n_scalar"}) {
      pointwise(rules, {("special_" + family + overload).c_str()});
    }
  }
}

}  // namespace batchrules
