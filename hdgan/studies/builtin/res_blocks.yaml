description: K, the number of ResBlocks at each resolution.
overrides:
  - recipe=paper
  - evaluate.every_steps=500
variants:
  k_1:
    - model.res_blocks=1
  k_0:
    - model.res_blocks=0
  k_2:
    - model.res_blocks=2
