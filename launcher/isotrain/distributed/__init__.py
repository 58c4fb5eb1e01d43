"""The splits of a model, and the only package that imports DeepSpeed."""
