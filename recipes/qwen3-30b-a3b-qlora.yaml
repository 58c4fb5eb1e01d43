# isotrain train recipe=qwen3-30b-a3b-qlora data.train=chats.jsonl
# QLoRA on the mixture Qwen3-30B-A3B, its experts included. Needs one 24 GB GPU.
defaults: [qwen3-8b-lora]
model:
  name: Qwen/Qwen3-30B-A3B
plugins:
  nf4:
    enabled: true
