"""A micro-batch's summed loss, without holding all its logits."""
