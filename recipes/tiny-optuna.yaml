# isotrain train -m recipe=tiny-optuna
# Searches for the tiny model's best learning rate. Needs `pip install 'hydra-optuna-sweeper<1.4'`.
defaults:
  - tiny
  - override hydra/sweeper: optuna
train:
  steps: 100
hydra:
  sweeper:
    n_trials: 12
    n_jobs: 1 # trials chosen at a time; they run one after another
    sampler:
      seed: 0 # the same command then proposes the same trials, and resumes
      n_startup_trials: 4
    params:
      optimizer.lr: tag(log, interval(1e-4, 1e-1))
