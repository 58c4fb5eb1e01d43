# isotrain train recipe=llama3-8b-128k data.train=books
# Llama 3.1 8B on rows of 128,000 tokens. Needs eight 80 GB GPUs, and access to the gated model.
defaults: [base/eight-gpus]
model:
  name: meta-llama/Llama-3.1-8B-Instruct
data:
  seq_len: 128000
  pack: true
train:
  global_batch: 8
parallel:
  context: 8
