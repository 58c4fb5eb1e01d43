# isotrain train recipe=kto data.train=judged.jsonl
# KTO on SmolLM2-135M-Instruct. Needs replies whose "label" is true or false.
defaults: [base/preferences]
task:
  name: kto
