"""The uncertainty of a success rate."""

import math

Z95 = 1.959964


def wilson_interval(successes: float, count: int) -> tuple[float, float]:
    """The 95% interval for a success rate."""
    z = Z95
    centre, spread = successes + z * z / 2, z * math.sqrt(successes * (count - successes) / count + z * z / 4)
    low, high = (centre - spread) / (count + z * z), (centre + spread) / (count + z * z)
    return low if successes else 0.0, high if successes < count else 1.0
