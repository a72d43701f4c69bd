#pragma once

namespace batchrules {

// Raises unless the innermost vmap was told how its samples draw.
void check_randomness();

}  // namespace batchrules
