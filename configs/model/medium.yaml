scales: [32, 64, 128]
width: 512
discriminator_width: 192
