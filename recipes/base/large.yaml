# A parent: a model of billions of parameters, on GPUs.
defaults: [finetune]
data:
  seq_len: 2048
train:
  micro_batch: auto
  precision: bf16
optimizer:
  lr: 1e-5
plugins:
  recompute:
    enabled: true
    scope: layer
    share: auto
