description: Conditioning augmentation, and the weight of its KL term.
overrides:
  - recipe=paper
  - evaluate.every_steps=500
variants:
  kl_4:
    - recipe.kl_weight=4
  kl_1:
    - recipe.kl_weight=1
  kl_0:
    - recipe.kl_weight=0
  no_augmentation:
    - model.augment_conditioning=false
