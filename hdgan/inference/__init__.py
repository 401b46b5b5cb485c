"""Model directories, image generation, and model import and export."""
