# isotrain train recipe=dpo data.train=preferences.jsonl
# Direct preference optimisation of SmolLM2-135M-Instruct. Needs "chosen" and "rejected" replies.
defaults: [base/preferences]
task:
  name: dpo
