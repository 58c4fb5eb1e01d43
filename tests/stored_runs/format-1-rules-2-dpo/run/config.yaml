model:
  name: base
  revision: null
  pretrained: true
  config: {}
  tokenizer: null
  chat_template: null
  add_tokens: []
  pad_token: null
  eos_token: null
  freeze: []
  train_towers: false
  image_processor: {}
  untie: null
  rules: 2
  attention: null
  trust_remote_code: false
data:
  train: chats.jsonl
  eval: 0.2
  task: dpo
  seq_len: 1024
  limit: null
  drop_long: false
  train_on_prompts: false
  pack: false
  shuffle: true
  stream: false
  workers: null
  on_error: stop
  columns: {}
  ignore_columns: []
  format: auto
  encoding: null
  prefix: ''
  prompt_format: []
  input_separator: "\n\n"
  parse_special_tokens: false
  noise_density: 0.15
  noise_span: 3.0
task:
  name: dpo
  beta: 0.1
  loss_type: sigmoid
  label_smoothing: 0.0
  sft_weight: 0.0
train:
  steps: 6
  epochs: null
  tokens: null
  global_batch: 5
  micro_batch: 2
  micro_tokens: null
  precision: fp32
  clip: 1.0
  seed: 0
  exact: false
  compile: false
  loss: auto
  packed_attention: auto
  non_finite: stop
optimizer:
  name: adamw_8bit
  lr: 0.01
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
schedule:
  name: cosine
  warmup_steps: 2
  warmup_ratio: null
  min_lr: 0.0
  decay_steps: 6
  stretch_steps: null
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
  context: 1
  expert: 1
checkpoint:
  every: null
  per_epoch: null
  minutes: 30.0
  keep: 2
eval:
  every: 3
  per_epoch: null
  metrics: []
  max_tokens: 128
  scored: null
  generation_batch: 8
run:
  name: base
  tensorboard: false
  sample: null
  export: model
  savings: false
  formerly: {}
plugins: {}
deepspeed: {}
deepspeed_file: null
