seed_everything: 0
model:
  swarm: ssa
  population: 20
  iterations: 30
data:
  path: breast_cancer
  fold: 0
trainer:
  accelerator: cpu
  devices: 1
  max_epochs: -1  # the module stops the Trainer when the search is complete
  log_every_n_steps: 1
  default_root_dir: runs/lightning_cli
