// The C functions that Python calls through ctypes, which ties the binary to no Python release.
#include <ATen/functorch/DynamicLayer.h>

#include "batchrules/core/rules.h"

// Returns null, or what went wrong.
extern "C" C10_EXPORT const char* batchrules_install() {
  static std::string failure;
  try {
    batchrules::install_rules();
  } catch (const c10::Error& error) {
    failure = error.what_without_backtrace();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  return failure.empty() ? nullptr : failure.c_str();
}

extern "C" C10_EXPORT void batchrules_set_enabled(int enabled) {
  batchrules::set_enabled(enabled != 0);
}

extern "C" C10_EXPORT int batchrules_enabled() { return batchrules::enabled(); }

extern "C" C10_EXPORT int batchrules_mode(int mode) {
  return batchrules::mode_on(static_cast<batchrules::Mode>(mode));
}

extern "C" C10_EXPORT int batchrules_set_mode(int mode, int on) {
  return batchrules::set_mode(static_cast<batchrules::Mode>(mode), on != 0);
}

// Whether the wrappers of the transform at this level are alive. Returns the earlier setting.
extern "C" C10_EXPORT int batchrules_set_alive(int level, int alive) {
  const auto& transform = at::functorch::getDynamicLayerStack()[level - 1].interpreter();
  return std::exchange(*transform.is_alive_ptr(), alive != 0);
}

extern "C" C10_EXPORT const char* batchrules_rules() {
  return batchrules::describe_rules().c_str();
}

extern "C" C10_EXPORT int64_t batchrules_calls(const char* name) {
  return batchrules::tally_of(name).calls;
}

extern "C" C10_EXPORT int64_t batchrules_deferrals(const char* name) {
  return batchrules::tally_of(name).deferrals;
}
