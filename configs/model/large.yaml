# 64, 128 and 256 px, sized for recipe=fast.
scales: [64, 128, 256]
width: 256
halve_at: [8, 32, 64, 256]
discriminator_width: 256
