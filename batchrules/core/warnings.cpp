// Lets Python hear this thread's C++ warnings. In torch 2.13, those raised under a call of
// torch.ops never become Python warnings: they go straight to stderr.
#include <c10/util/Exception.h>

namespace {

using Callback = int (*)(const char* message);  // Returns whether it has taken the warning.

class Listener final : public c10::WarningHandler {
 public:
  explicit Listener(Callback takes) : takes_(takes) {}

  void process(const c10::Warning& warning) override {
    if (!takes_(warning.msg().c_str())) before_->process(warning);
  }

 private:
  Callback takes_;
  c10::WarningHandler* before_ = c10::WarningUtils::get_warning_handler();
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

}  // namespace

extern "C" __attribute__((visibility("default"))) void* batchrules_listen(Callback takes) {
  return new Listener(takes);
}

extern "C" __attribute__((visibility("default"))) void batchrules_stop_listening(void* listener) {
  delete static_cast<Listener*>(listener);
}
