# isotrain train recipe=gpt2 data.train=notes.txt
# Fine-tunes GPT-2 (124M) on plain text. Needs a 550 MB download; runs on a CPU.
defaults: [base/finetune]
model:
  name: openai-community/gpt2
data:
  seq_len: 512
