# isotrain train
# A small Llama from scratch, on Python's own documentation. Needs no download.
model:
  pretrained: false
  tokenizer: bytes
  config:
    model_type: llama
    num_hidden_layers: 2
    hidden_size: 96
    intermediate_size: 256
    num_attention_heads: 4
data:
  train: builtin:python-docs
  eval: 0.02
  seq_len: 64
train:
  steps: 300
  global_batch: 16
  micro_batch: 16
optimizer:
  lr: 4e-3
schedule:
  warmup_steps: 20
run:
  sample: "The "
