# isotrain train recipe=llama3-8b-lora data.train=chats.jsonl
# Chat tuning of Llama 3 8B with LoRA. Needs one 24 GB GPU, and access to the gated model.
defaults: [base/large, base/lora]
model:
  name: meta-llama/Meta-Llama-3-8B-Instruct
