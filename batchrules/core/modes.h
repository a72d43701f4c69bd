// The switch, and the modes of the calling thread.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

namespace batchrules {

// The first three are numbered as in Python.
enum class Mode { kDisabled, kPortable, kBranchOnValues, kNoRewrites };

bool mode_on(Mode mode);
// Returns the earlier setting.
bool set_mode(Mode mode, bool on);

void set_enabled(bool enabled);
// The process-wide switch is on, and this thread is not inside disabled().
bool enabled();

class ModeGuard {
 public:
  explicit ModeGuard(Mode mode) : mode_(mode), before_(set_mode(mode, true)) {}
  ModeGuard(const ModeGuard&) = delete;
  ~ModeGuard() { set_mode(mode_, before_); }

 private:
  Mode mode_;
  bool before_;
};

}  // namespace batchrules
