#include "batchrules/core/modes.h"

#include <atomic>

namespace batchrules {
namespace {

std::atomic<bool> switched_on{true};

// A mode must follow a backward pass onto autograd's device threads, which a thread_local would
// not. PyTorch carries the excluded dispatch keys there, so each mode is the exclusion of a key
// that no tensor has in a released wheel. None may lie between functorch's front and back keys,
// which a transform excludes.
constexpr c10::DispatchKey kModeKeys[] = {c10::DispatchKey::Vulkan,
                                          c10::DispatchKey::CustomRNGKeyId, c10::DispatchKey::FPGA,
                                          c10::DispatchKey::Metal};

}  // namespace

bool mode_on(Mode mode) {
  return c10::impl::tls_is_dispatch_key_excluded(kModeKeys[static_cast<int>(mode)]);
}

bool set_mode(Mode mode, bool on) {
  const bool before = mode_on(mode);
  c10::impl::tls_set_dispatch_key_excluded(kModeKeys[static_cast<int>(mode)], on);
  return before;
}

void set_enabled(bool enabled) { switched_on.store(enabled, std::memory_order_relaxed); }

bool enabled() { return switched_on.load(std::memory_order_relaxed) && !mode_on(Mode::kDisabled); }

}  // namespace batchrules
