# isotrain train recipe=smollm2-dpo data.train=pairs.jsonl
# Preference tuning of SmolLM2-135M-Instruct. Needs pairs with "prompt", "chosen" and "rejected".
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  eval: 0.05
  seq_len: 512
train:
  global_batch: 16
  micro_batch: 1
optimizer:
  lr: 2e-6
plugins:
  dpo:
    enabled: true
