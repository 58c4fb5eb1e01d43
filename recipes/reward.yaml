# isotrain train recipe=reward data.train=preferences.jsonl
# A reward model from SmolLM2-135M-Instruct. Needs "chosen" and "rejected" replies.
defaults: [base/preferences]
task:
  name: reward
optimizer:
  lr: 2e-5
