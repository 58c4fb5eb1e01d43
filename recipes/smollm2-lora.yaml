# isotrain train recipe=smollm2-lora data.train=chats.jsonl
# Chat tuning of SmolLM2-135M-Instruct with LoRA. Needs a 270 MB download; runs on a CPU.
defaults: [smollm2, base/lora]
