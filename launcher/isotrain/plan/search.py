"""Finds the largest size that fits, with few tries when the guess is good."""

from collections.abc import Callable


def largest_fitting(fits: Callable[[int], bool], most: int, guess: int) -> int:
    """The largest of 1 to `most` that fits, or 0. It never tries far above a size that did."""
    guess = max(1, min(guess, most))
    stride = 1
    if fits(guess):
        low = guess
        while low < most and fits(size := min(most, low + stride)):
            low, stride = size, stride * 2
        high = min(most, low + stride) if low < most else most + 1
    else:
        high = guess
        while high > 1 and not fits(size := max(1, high - stride)):
            high, stride = size, stride * 2
        low = max(1, high - stride) if high > 1 else 0
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low
