# Warm-up, then the peak rate.
name: constant
