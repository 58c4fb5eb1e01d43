# Warm-up, a stable stretch at the peak, then a decay to min_lr.
name: wsd
