"""The only modules that import Hydra and OmegaConf."""
