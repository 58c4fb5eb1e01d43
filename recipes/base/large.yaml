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
run:
  formerly: # keeps the default folders of runs that began with these values
    train: {micro_batch: 1}
    plugins: {recompute: {share: 1.0}}
