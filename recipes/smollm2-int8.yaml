# isotrain train recipe=smollm2-int8 data.train=chats.jsonl
# LoRA over SmolLM2-135M-Instruct frozen in int8. Needs a 270 MB download; runs on a CPU.
defaults: [smollm2-lora]
plugins:
  int8:
    enabled: true
    mode: frozen
