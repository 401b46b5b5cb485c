# `base` holds every key with its default: see hdgan/training/config.py, or run `hdgan train --cfg job`.
defaults:
  - base
  - model: small
  - recipe: fast
  - text: minilm
  - data: null
  - experiment: null
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: stderr

hydra:
  # A run directory holds its own config.yaml, and Hydra must write nothing into one that is in use.
  output_subdir: null
  run:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S}
  sweep:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S}
  job:
    name: train
