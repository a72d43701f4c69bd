// The list operators of torch.optim and of gradient clipping. Their composite definitions run the
// plain operator on each tensor of the list.
#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

void with_in_place(Rules& rules, std::initializer_list<std::string> names,
                   std::initializer_list<const char*> overloads) {
  for (const auto& name : names) {
    for (const char* overload : overloads) {
      rules.composite(
          {("_foreach_" + name + overload).c_str(), ("_foreach_" + name + "_" + overload).c_str()});
    }
  }
}

}  // namespace

RULES(rules) {
  with_in_place(rules, {"abs", "neg", "sign", "sqrt", "rsqrt", "reciprocal"}, {""});
  with_in_place(
      rules, {"sub", "mul", "div", "pow", "lerp", "maximum", "minimum", "clamp_min", "clamp_max"},
      {".List", ".Scalar", ".ScalarList"});
  with_in_place(rules, {"mul", "div"}, {".Tensor"});
  with_in_place(rules, {"add"}, {".ScalarList"});
  with_in_place(rules, {"addcmul", "addcdiv"}, {".Scalar", ".ScalarList"});
  rules.composite({"_foreach_pow.ScalarAndTensor", "_foreach_norm.Scalar", "_foreach_max",
                   "_foreach_zero_", "_foreach_copy_"});
}

}  // namespace batchrules
