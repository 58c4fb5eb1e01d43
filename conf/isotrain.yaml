# Hydra's primary config. The keys and their defaults are the dataclasses in isotrain.config;
# this file only keeps Hydra from writing files or taking over logging.
defaults:
  - _self_
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

hydra:
  output_subdir: null
  job:
    name: isotrain
    chdir: false
  run:
    dir: .
