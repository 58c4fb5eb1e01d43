# Warm-up, then half a cosine down to min_lr.
name: cosine
