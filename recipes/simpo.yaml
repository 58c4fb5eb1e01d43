# isotrain train recipe=simpo data.train=preferences.jsonl
# SimPO, which uses no reference, on SmolLM2-135M-Instruct. Needs "chosen" and "rejected" replies.
defaults: [base/preferences]
task:
  name: simpo
