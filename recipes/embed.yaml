# isotrain train recipe=embed data.train=queries.jsonl
# An embedding model from MiniLM. Needs "anchor" and "positive", and a 90 MB download.
defaults: [base/finetune]
model:
  name: sentence-transformers/all-MiniLM-L6-v2
task:
  name: embed
data:
  seq_len: null  # the base's own
train:
  global_batch: 128  # Each pair's negatives are all the others, so more is better.
  micro_tokens: 4096
optimizer:
  lr: 5e-5
