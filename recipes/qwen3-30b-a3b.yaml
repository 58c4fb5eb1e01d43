# isotrain train recipe=qwen3-30b-a3b data.train=chats.jsonl
# Chat tuning of the mixture Qwen3-30B-A3B, all weights. Needs eight 80 GB GPUs.
defaults: [base/eight-gpus]
model:
  name: Qwen/Qwen3-30B-A3B
optimizer:
  name: adamw_8bit
parallel:
  zero: 1
  expert: 4
  pipeline: 2
