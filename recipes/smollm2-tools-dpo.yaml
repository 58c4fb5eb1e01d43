# isotrain train recipe=smollm2-tools-dpo stages.tools.data.train=chats.jsonl stages.dpo.data.train=preferences.jsonl
# SmolLM2-135M-Instruct learns tool calls, and then preferences. Needs a file for each stage.
defaults: [smollm2]
model:
  chat_template: chatml  # The model's own template drops tools.
stages:
  tools:
    data.train: ???
  dpo:
    task: dpo
    data.train: ???
    optimizer.lr: 5e-6
