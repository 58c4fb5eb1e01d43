# isotrain train recipe=t5-translation data.train=pairs.jsonl
# English to German with t5-small, from source/target rows. Needs a 240 MB download; runs on a CPU.
defaults: [base/t5]
task: seq2seq
data:
  prefix: "translate English to German: "
