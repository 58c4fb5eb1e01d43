# A parent: t5-small, whose tokenizer has the sentinels that span corruption needs.
defaults: [finetune]
model:
  name: google-t5/t5-small
data:
  seq_len: 256
train:
  micro_batch: 8
optimizer:
  lr: 3e-4
