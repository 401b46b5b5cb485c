# The authors' release: 41.4 million parameters in the generator, 25.7 million in the discriminators.
scales: [64, 128, 256]
width: 1024
halve_at: [8, 32, 128, 256]
padding: reflect
discriminator_width: 512
local_maps: {"256": 5}
