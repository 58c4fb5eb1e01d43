"""Which layers are recomputed."""

import math


def chosen_layers(count: int, every: int, share: float) -> list[int]:
    """Positions from 0, spread evenly so that each pipeline stage gets its part."""
    if every > 1:
        return list(range(0, count, every))
    wanted = min(count, max(1, math.ceil(round(share * count, 6))))
    return [number * count // wanted for number in range(wanted)]
