# Hydra's own settings. Isotrain's keys and their defaults are the dataclasses in isotrain.config;
# this file keeps Hydra from writing files or taking over logging.
defaults:
  - _self_
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

hydra:
  output_subdir: null
  job:
    name: isotrain
    chdir: false
    id: "${.num}"
    num: 0
  run:
    dir: ${run.dir}
  runtime:
    output_dir: ${run.dir}
  sweep: # empty: under run.dir, and named by the job's values
    dir: ""
    subdir: ""
