# A parent: SmolLM2-135M-Instruct learns from judged replies, which wants a low rate.
defaults: [finetune]
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
optimizer:
  lr: 5e-6
