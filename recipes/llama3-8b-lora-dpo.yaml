# isotrain train recipe=llama3-8b-lora-dpo data.train=preferences.jsonl
# DPO of Llama 3 8B with LoRA. Needs one 24 GB GPU, and access to the gated model.
defaults: [llama3-8b-lora]
task:
  name: dpo
optimizer:
  lr: 1e-5
