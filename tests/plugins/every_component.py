"""A plugin with one component of each kind."""

import string

import torch
from pydantic import PositiveInt
from torch import nn

import hdgan


class WidthSettings(hdgan.Settings):
    width: PositiveInt = 4


class FileSettings(hdgan.Settings):
    file_name: str = "steps.txt"


@hdgan.register_loss("brightness")
def compute_brightness_error(context):
    return (context.fake_images[-1].mean() - context.real_images[-1].mean()).square()


@hdgan.register_generator("linear", settings=WidthSettings)
class LinearGenerator(hdgan.BaseGenerator):
    def __init__(self, config, text_dim, settings):
        super().__init__(config, text_dim)
        self.hidden = nn.Linear(text_dim + self.noise_dim, settings.width)
        self.heads = nn.ModuleList(nn.Linear(settings.width, 3 * scale**2) for scale in config.scales)
        self.register_buffer("gain", torch.tensor(0.5), persistent=False)

    def forward(self, text_embedding, noise, top_scale=None):
        x = self.gain * self.hidden(torch.cat([text_embedding, noise], dim=1))
        images = [
            head(x).tanh().view(-1, 3, scale, scale)
            for scale, head in zip(self.config.scales, self.heads, strict=True)
            if scale <= (top_scale or scale)
        ]
        return images, x.new_zeros(())


@hdgan.register_discriminator("projection")
class ProjectionDiscriminator(hdgan.BaseDiscriminator):
    def __init__(self, config, scale, text_dim):
        super().__init__()
        self.linear = nn.Linear(3 * scale**2, 1 + text_dim)
        self.frozen_gain = nn.Parameter(torch.ones(()), requires_grad=False)

    def forward(self, images, text_embedding):
        x = self.linear(nn.functional.dropout(self.frozen_gain * images.flatten(1), 0.1))
        return x[:, :1], (x[:, 1:] * text_embedding).mean(1)


@hdgan.register_backbone("random_pyramid")
class RandomPyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, 5, 2, 2), nn.Conv2d(5, 7, 2, 2)

    def forward(self, images):
        fine = self.fine(images).relu()
        return [fine, self.coarse(fine)]


@hdgan.register_text_encoder("letters")
class LetterCounts(hdgan.TextEncoder):
    dim = 26

    def encode_batch(self, captions):
        return torch.tensor([[caption.count(letter) for letter in string.ascii_lowercase] for caption in captions])


@hdgan.register_metric("mean_red", better="higher")
def compute_mean_red(context):
    return float(torch.cat([images[:, 0] for images in context.images.iter_batches()]).float().mean())


@hdgan.register_layout("pairs", matches="*.pairs")
def read_records(context):
    for line in context.read_text("index.pairs").splitlines():
        name, caption = line.split("=")
        yield hdgan.Record(name, context.find_image(name), [caption])


@hdgan.register_callback("step_file", settings=FileSettings)
class StepFileCallback(hdgan.Callback):
    def __init__(self, settings):
        self.file_name = settings.file_name

    def on_step_end(self, state):
        with (state.run_directory / self.file_name).open("a") as file:
            print(state.step, file=file)
