# isotrain train recipe=llama-1b-pretrain data.train=corpus
# A 1B Llama from scratch with Muon, on 20B streamed tokens. Needs eight 80 GB GPUs.
defaults: [base/eight-gpus]
model:
  pretrained: false
  tokenizer: HuggingFaceTB/SmolLM2-135M
  config:
    model_type: llama
    num_hidden_layers: 16
    hidden_size: 2048
    intermediate_size: 8192
    num_attention_heads: 32
    num_key_value_heads: 8
    tie_word_embeddings: true
data:
  stream: true
  pack: true
  eval: null
train:
  tokens: 20000000000
  global_batch: 512
optimizer:
  name: muon
  lr: 1e-3
  betas: [0.9, 0.95]
  weight_decay: 0.1
schedule:
  warmup_steps: 500
parallel:
  zero: 1
