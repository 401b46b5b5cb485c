description: With and without the local image loss. In the paper it raised both IS and VS.
overrides:
  - recipe=paper
  - evaluate.every_steps=500
variants:
  with: []
  without:
    - recipe.local_weight=0
