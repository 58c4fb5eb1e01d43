# isotrain train recipe=qwen3-8b-lora-grpo data.train=problems.jsonl
# GRPO of Qwen3 8B with LoRA on maths problems. Needs one 80 GB GPU.
defaults: [qwen3-8b-lora]
task:
  name: grpo
  reward_funcs: [math]
  max_completion_length: 1536
optimizer:
  lr: 1e-5
