# isotrain train recipe=all-five
# The five built-in systems in one run of eight processes. Needs 2 GB of memory, and no download.
defaults: [tiny]
model:
  config:
    num_hidden_layers: 4
train:
  steps: 20
  micro_batch: 2
schedule:
  warmup_steps: 2
cluster:
  hosts: 2
  devices: 4
  one_machine: true
parallel:
  tensor: 2 # within a host
  pipeline: 2 # across the hosts, which leaves 2 for data
  zero: 1
plugins:
  recompute: {enabled: true}
  deferred_reduce: {enabled: true}
  partial_transfer: {enabled: true}
  host_split: {enabled: true}
  int8: {enabled: true, mode: train}
run:
  sample: null
  savings: true
