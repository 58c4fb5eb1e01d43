# A parent: full fine-tuning of about 8B parameters, sharded over one host's eight GPUs.
defaults: [large]
train:
  global_batch: 64
cluster:
  devices: 8
parallel:
  zero: 3
