// The C functions that Python calls through ctypes, which ties the binary to no Python release.
#include "batchrules/core/rules.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// Returns null, or what went wrong.
EXPORT const char* batchrules_install() {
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

EXPORT void batchrules_set_enabled(int enabled) { batchrules::set_enabled(enabled != 0); }

EXPORT int batchrules_enabled() { return batchrules::enabled(); }

EXPORT int batchrules_set_mode(int mode, int on) {
  return batchrules::set_mode(static_cast<batchrules::Mode>(mode), on != 0);
}

EXPORT const char* batchrules_rules() { return batchrules::describe_rules().c_str(); }

EXPORT int64_t batchrules_calls(const char* name) { return batchrules::tally_of(name).calls; }

EXPORT int64_t batchrules_deferrals(const char* name) {
  return batchrules::tally_of(name).deferrals;
}
