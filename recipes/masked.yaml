# isotrain train recipe=masked data.train=notes.txt
# DistilBERT goes on pretraining. Needs plain text, and a 270 MB download.
defaults: [base/finetune]
model:
  name: distilbert/distilbert-base-uncased
task:
  name: masked
data:
  seq_len: 256
train:
  micro_tokens: 2048
optimizer:
  lr: 5e-5
