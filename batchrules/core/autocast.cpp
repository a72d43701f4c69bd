#include "batchrules/core/autocast.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

namespace batchrules {
namespace {

using c10::DispatchKey;

c10::DispatchKeySet live_keys(const Tensor& tensor) {
  const auto excluded = c10::impl::tls_local_dispatch_key_set().excluded_;
  return (tensor.key_set() & c10::autocast_dispatch_keyset) - excluded;
}

std::optional<DispatchKey> live_key(Call& call) {
  std::optional<DispatchKey> key;
  if (c10::impl::tls_is_dispatch_keyset_excluded(c10::autocast_dispatch_keyset)) return key;
  any_tensor(call.values(), [&](const Tensor& tensor) {
    if (autocast_on(tensor)) key = live_keys(tensor).highestPriorityTypeId();
    return key.has_value();
  });
  return key;
}

void apply_policy(Call& call, DispatchKey key) {
  // A cast made inside a transform is wrapped by it, and must not be found again outside.
  const bool caching = at::autocast::is_autocast_cache_enabled();
  at::autocast::set_autocast_cache_enabled(false);
  const auto restore =
      c10::make_scope_exit([&] { at::autocast::set_autocast_cache_enabled(caching); });
  call.dispatch_to(key);
}

}  // namespace

bool has_autocast_policy(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(DispatchKey::AutocastCPU) ||
         op.hasKernelForDispatchKey(DispatchKey::AutocastCUDA);
}

bool autocast_on(const Tensor& tensor) { return !live_keys(tensor).empty(); }

bool autocast_in_front(Call& call) {
  const auto key = live_key(call);
  if (!key || !call.op().hasKernelForDispatchKey(*key)) return false;
  apply_policy(call, *key);
  return true;
}

void autocast_at_vmap_level(Call& call, Action rule) {
  const auto key = live_key(call);
  if (!key) return rule();
  if (call.op().hasKernelForDispatchKey(*key)) {
    return without_autocast_below([&] { apply_policy(call, *key); });
  }
  if (call.op().hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd)) return rule();
  const c10::impl::ExcludeDispatchKeyGuard off(c10::autocast_dispatch_keyset);
  without_autocast_below(rule);
}

}  // namespace batchrules
