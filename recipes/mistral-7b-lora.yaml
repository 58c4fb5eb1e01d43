# isotrain train recipe=mistral-7b-lora data.train=chats.jsonl
# Chat tuning of Mistral 7B with LoRA. Needs one 24 GB GPU.
defaults: [base/large, base/lora]
model:
  name: mistralai/Mistral-7B-Instruct-v0.3
