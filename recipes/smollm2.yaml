# isotrain train recipe=smollm2 data.train=chats.jsonl
# Chat tuning of SmolLM2-135M-Instruct, all weights. Needs a 270 MB download; runs on a CPU.
defaults: [base/finetune]
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
