description: Whether the discriminators share their top layers. In the paper that did not help.
overrides:
  - recipe=paper
  - evaluate.every_steps=500
variants:
  separate: []
  shared:
    - model.shared_discriminator=true
