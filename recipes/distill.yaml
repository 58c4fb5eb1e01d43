# isotrain train recipe=distill data.train=chats.jsonl
# SmolLM2-135M-Instruct learns from the 360M. Needs a 1 GB download; runs on a CPU.
defaults: [smollm2]
task:
  name: distill
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
