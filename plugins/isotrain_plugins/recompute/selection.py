"""Which layers are recomputed."""

import math
from typing import Literal


def chosen_layers(count: int, every: int, share: float | Literal["auto"]) -> list[int]:
    """Positions from 0, spread evenly so that each pipeline stage gets its part."""
    if every > 1:
        return list(range(0, count, every))
    if share == "auto":  # not settled yet
        return list(range(count))
    wanted = min(count, max(share > 0, math.ceil(round(share * count, 6))))
    return [number * count // wanted for number in range(wanted)]
