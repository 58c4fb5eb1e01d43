# isotrain train recipe=shakespeare data.train=train.txt data.eval=val.txt
# A byte-level Llama at the size of nanoGPT's CPU run. Needs a text, such as Tiny Shakespeare.
model:
  pretrained: false
  tokenizer: bytes
  config:
    model_type: llama
    num_hidden_layers: 4
    hidden_size: 128
    intermediate_size: 352
    num_attention_heads: 4
    tie_word_embeddings: true
data:
  seq_len: 64
train:
  steps: 2000
  global_batch: 12
  micro_batch: 12
optimizer:
  lr: 1e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1
schedule:
  warmup_steps: 100
  min_lr: 1e-4
run:
  sample: "ROMEO:"
