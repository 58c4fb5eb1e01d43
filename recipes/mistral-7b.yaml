# isotrain train recipe=mistral-7b data.train=chats.jsonl
# Chat tuning of Mistral 7B, all weights. Needs eight 80 GB GPUs.
defaults: [base/eight-gpus]
model:
  name: mistralai/Mistral-7B-Instruct-v0.3
