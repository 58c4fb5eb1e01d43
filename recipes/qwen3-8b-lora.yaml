# isotrain train recipe=qwen3-8b-lora data.train=chats.jsonl
# Chat tuning of Qwen3 8B with LoRA. Needs one 24 GB GPU.
defaults: [base/large, base/lora]
model:
  name: Qwen/Qwen3-8B
