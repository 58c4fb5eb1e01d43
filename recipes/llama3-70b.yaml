# isotrain train recipe=llama3-70b data.train=chats.jsonl cluster=slurm
# Chat tuning of Llama 3 70B. Needs four hosts of eight 80 GB GPUs, and access to the gated model.
defaults: [base/large]
model:
  name: meta-llama/Meta-Llama-3-70B-Instruct
train:
  global_batch: 64
cluster:
  hosts: 4
  devices: 8
parallel:
  tensor: 8 # within a host
  pipeline: 4 # across hosts
