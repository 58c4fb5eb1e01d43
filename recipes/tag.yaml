# isotrain train recipe=tag data.train=train.conll
# A tagger from DistilBERT. Needs a CoNLL file or "tokens" and "tags", and a 270 MB download.
defaults: [base/finetune]
model:
  name: distilbert/distilbert-base-uncased
task:
  name: tag
data:
  seq_len: 256
train:
  micro_tokens: 4096
optimizer:
  lr: 5e-5
