# isotrain train recipe=smollm2-grpo data.train=problems.jsonl
# GRPO of SmolLM2-135M-Instruct on maths problems. Needs a "question" and an "answer" for each.
defaults: [base/finetune]
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
task:
  name: grpo
  reward_funcs: [math]
  max_completion_length: 256
train:
  global_batch: 8
optimizer:
  lr: 1e-5
