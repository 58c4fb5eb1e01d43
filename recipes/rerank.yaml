# isotrain train recipe=rerank data.train=relevance.jsonl
# A cross-encoder from MiniLM. Needs "query", "document" and "label", and a 90 MB download.
defaults: [base/finetune]
model:
  name: sentence-transformers/all-MiniLM-L6-v2
task:
  name: classify
  problem: binary
data:
  seq_len: 256
train:
  micro_tokens: 4096
optimizer:
  lr: 5e-5
