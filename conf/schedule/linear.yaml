# Warm-up, then a straight line down to min_lr.
name: linear
