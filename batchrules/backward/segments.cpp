#include "batchrules/forward/segments.h"

#include "batchrules/core/rules.h"

namespace batchrules {

RULES(rules) { rules.handle(Kind::kRule, by_segments, {"_segment_reduce_backward"}); }

}  // namespace batchrules
