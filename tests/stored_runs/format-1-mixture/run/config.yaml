model:
  name: base
  revision: null
  pretrained: true
  config: {}
  tokenizer: null
  chat_template: null
  add_tokens: []
  attention: null
  trust_remote_code: false
data:
  train: chats.jsonl
  eval: 0.2
  task: causal
  seq_len: 1024
  pack: false
  shuffle: true
  columns: {}
  format: auto
  encoding: null
  prefix: ''
  parse_special_tokens: false
  noise_density: 0.15
  noise_span: 3.0
train:
  steps: 6
  epochs: null
  global_batch: 5
  micro_batch: 2
  precision: fp32
  clip: 1.0
  seed: 0
  compile: false
  loss: auto
  non_finite: stop
optimizer:
  name: adamw
  lr: 0.01
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
schedule:
  name: cosine
  warmup_steps: 2
  min_lr: 0.0
  decay_steps: 6
cluster:
  devices: 1
  hosts: 1
  memory_gb: null
  timeout: 1800.0
  restarts: 0
parallel:
  zero: 0
  tensor: 1
  pipeline: 1
  sequence: false
  offload: none
checkpoint:
  every: null
  minutes: 30.0
  keep: 2
eval:
  every: 3
run:
  name: base
  tensorboard: false
  sample: null
plugins:
  int8:
    mode: frozen
    targets:
    - '*'
    skip: []
    output_layer: false
    outliers: auto
    calibration_tokens: 2048
    max_error: null
    backend: auto
    tensor_cores: true
    enabled: true
  lora:
    rank: 2
    alpha: null
    targets:
    - '*'
    dropout: 0.0
    enabled: true
deepspeed: {}
deepspeed_file: null
