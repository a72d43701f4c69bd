"""What a batch tells later ones: the next bound, and the loss scale. Both go by noisy counts."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class AdaptiveBound:
    """It follows a quantile of the norms. The fields are those of Opacus's AdaClipDPOptimizer."""

    target_unclipped_quantile: float
    clipbound_learning_rate: float
    max_clipbound: float
    min_clipbound: float
    unclipped_num_std: float

    def __post_init__(self) -> None:
        if not 0 <= self.min_clipbound < self.max_clipbound:
            raise ValueError("make_private: max_clipbound must be larger than min_clipbound")

    def noise_multiplier(self, accounted: float) -> float:
        """That of the gradient. The count takes the rest of what is accounted."""
        if accounted >= 2 * self.unclipped_num_std:
            raise ValueError(
                f"adaptive clipping: the noise multiplier, {accounted}, must be smaller than "
                "2 * unclipped_num_std"
            )
        return accounted and (accounted**-2 - (2 * self.unclipped_num_std) ** -2) ** -0.5

    def moved(self, bound: float, unclipped_share: float) -> float:
        change = -self.clipbound_learning_rate * (unclipped_share - self.target_unclipped_quantile)
        return min(max(bound * math.exp(min(change, 700)), self.min_clipbound), self.max_clipbound)


class Overflows:
    """Decides when a GradScaler should lower its scale.

    Its own rule would let one sample change how all later ones are computed. But a sample that
    overflows adds nothing to the sum, so it can add its bound to one more coordinate, under the
    same noise and at no cost in epsilon. This adds up that coordinate until it stands out.
    """

    def __init__(self) -> None:
        self.too_many = False
        self._scale = self._count = self._variance = 0.0

    def add(self, scale: float, noisy_count: float, deviation: float) -> None:
        if scale != self._scale:
            self._scale, self._count, self._variance = scale, 0.0, 0.0
        self._count += noisy_count
        self._variance += deviation**2
        self.too_many = scale > 1 and self._count > 0.5 + 4 * math.sqrt(self._variance)
