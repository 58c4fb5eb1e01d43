# isotrain train recipe=llama3-8b data.train=chats.jsonl
# Chat tuning of Llama 3 8B, all weights. Needs eight 80 GB GPUs, and access to the gated model.
defaults: [base/eight-gpus]
model:
  name: meta-llama/Meta-Llama-3-8B-Instruct
