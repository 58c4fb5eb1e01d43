# isotrain train recipe=t5-span-corruption data.train=notes.txt
# Continues t5-small's pretraining on plain text. Needs a 240 MB download; runs on a CPU.
defaults: [base/t5]
task: span_corruption
