# A parent: full fine-tuning, one pass over the data, with a part of it held out.
data:
  eval: 0.05
  seq_len: 1024
train:
  epochs: 1
  global_batch: 16
optimizer:
  lr: 1e-4
schedule:
  warmup_steps: 10
