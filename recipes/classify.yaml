# isotrain train recipe=classify data.train=labelled.jsonl
# A text classifier from DistilBERT. Needs "text" and "label", and a 270 MB download.
defaults: [base/finetune]
model:
  name: distilbert/distilbert-base-uncased
task:
  name: classify
data:
  seq_len: 256
train:
  micro_tokens: 4096
optimizer:
  lr: 5e-5
