"""The networks: layers, conditioning, generator, discriminators, pretrained backbones."""
