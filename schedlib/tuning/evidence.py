"""What a few noisy pairs of times say about which side is faster."""

import math
from dataclasses import dataclass

import numpy as np

# Less than this is within what the placement of code and data does to one and the same kernel.
MARGIN = 0.01
_TRIMMED = 0.2  # of the turns at each end, since an interrupt can make any one arbitrarily slow


def log_gains(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """For each turn that `after` stayed for."""
    return np.log(before[: len(after)] / after)


@dataclass(frozen=True)
class Gain:
    """The logarithm of a speed-up, and the half-width of its 95% interval."""

    mean: float
    error: float

    @classmethod
    def of(cls, before: np.ndarray, after: np.ndarray) -> "Gain":
        """From the times of the same turns."""
        return cls.over(log_gains(before, after))

    @classmethod
    def over(cls, turns: np.ndarray) -> "Gain":
        """By Yuen's trimmed t-test."""
        gains = np.sort(turns)
        cut = int(_TRIMMED * len(gains))
        kept = gains[cut : len(gains) - cut]
        if len(kept) < 2:
            return cls(float(kept.mean()), math.inf)
        squares = np.clip(gains, kept[0], kept[-1]).var() * len(gains)
        student = 1.96 + 2.4 / (len(kept) - 1) + 4 / (len(kept) - 1) ** 2  # a fit to its table
        return cls(float(kept.mean()), student * math.sqrt(squares / len(kept) / (len(kept) - 1)))

    @property
    def ratio(self) -> float:
        return math.exp(self.mean)

    @property
    def is_possible(self) -> bool:
        """Worth more turns."""
        return self.mean + self.error / 3 > MARGIN

    @property
    def is_likely(self) -> bool:
        """Enough to search on from. It would be wrong about one time in six."""
        return self.mean > max(MARGIN, self.error / 2)

    @property
    def is_certain(self) -> bool:
        return self.mean > max(MARGIN, self.error)

    def __str__(self) -> str:
        low, high = (math.exp(self.mean + sign * self.error) for sign in (-1, 1))
        return f"{self.ratio:.2f}× ({low:.2f} to {high:.2f})"
