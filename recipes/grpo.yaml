# isotrain train recipe=grpo
# A small Llama from scratch learns the larger of two digits from rewards alone. Needs no download.
defaults: [tiny]
task:
  name: grpo
  reward_funcs: [exact_match]
  num_generations: 64
  max_completion_length: 1
data:
  train: builtin:larger-digit
  eval: 0.1
  seq_len: 16
train:
  steps: 300
  micro_batch: 1024
optimizer:
  lr: 1e-3
run:
  sample: null
