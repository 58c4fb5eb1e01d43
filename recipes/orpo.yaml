# isotrain train recipe=orpo data.train=preferences.jsonl
# ORPO, which uses no reference, on SmolLM2-135M-Instruct. Needs "chosen" and "rejected" replies.
defaults: [base/preferences]
task:
  name: orpo
