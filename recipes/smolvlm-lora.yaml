# isotrain train recipe=smolvlm-lora data.train=pictures.jsonl
# Chats with images, on SmolVLM-256M-Instruct with LoRA. Needs a 520 MB download; runs on a CPU.
defaults: [base/finetune, base/lora]
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  image_processor:
    do_image_splitting: false # Each image then takes 64 tokens, and not up to 1,088.
