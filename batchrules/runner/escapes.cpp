// Finds the tensors of a grad transform that outlive it. Each shares its level's flag of life.
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/TensorWrapper.h>

namespace batchrules {
namespace {

using at::functorch::TensorWrapper;
using Life = std::weak_ptr<bool>;

// The flag has no accessor. An explicit instantiation may name a private member.
const std::shared_ptr<bool>& life_of(const TensorWrapper& wrapper);
template <auto member>
struct LifeAccess {
  friend const std::shared_ptr<bool>& life_of(const TensorWrapper& wrapper) {
    return wrapper.*member;
  }
};
template struct LifeAccess<&TensorWrapper::is_alive_>;

}  // namespace

// Of the innermost transform.
extern "C" C10_EXPORT Life* batchrules_life() {
  return new Life(at::functorch::getDynamicLayerStack().back().interpreter().is_alive_ptr());
}

extern "C" C10_EXPORT void batchrules_forget_life(Life* life) { delete life; }

extern "C" C10_EXPORT int64_t batchrules_survivors(const Life* life) { return life->use_count(); }

extern "C" C10_EXPORT int batchrules_is_survivor(const Life* life, const c10::TensorImpl* tensor) {
  const auto* wrapper = dynamic_cast<const TensorWrapper*>(tensor);
  return wrapper && life_of(*wrapper) == life->lock();
}

}  // namespace batchrules
