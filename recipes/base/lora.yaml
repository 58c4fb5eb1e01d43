# A parent: LoRA adapters, which want a higher rate than full fine-tuning.
optimizer:
  lr: 2e-4
plugins:
  lora:
    enabled: true
    rank: 16
