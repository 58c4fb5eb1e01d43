# isotrain train recipe=qwen3-8b data.train=chats.jsonl
# Chat tuning of Qwen3 8B, all weights. Needs eight 80 GB GPUs.
defaults: [base/eight-gpus]
model:
  name: Qwen/Qwen3-8B
