"""Exporting a model directory with a model card, for the Hugging Face Hub."""

from functools import partial

from hdgan.inference.output_directory import OutputDirectory
from hdgan.inference.pipeline import TextToImagePipeline
from hdgan.inference.serialization import ModelMetadata, create_model_directory
from hdgan.models.registry import GENERATORS
from hdgan.runtime.plugins import is_builtin_module

MODEL_CARD_TEMPLATE = """\
---
library_name: hdgan
pipeline_tag: text-to-image
tags: [gan, hdgan]
---

# A {top_scale} px HDGAN model

A text-to-image generator for hdgan, after [Zhang, Xie and Yang, CVPR 2018](https://arxiv.org/abs/1802.09178).

```sh
hdgan generate MODEL {arguments} -n 8 --out images
```

MODEL is this directory, or its name on the Hub.
{plugin_notes}
| | |
|---|---|
| Side outputs | {scales} px |
| Parameters | {parameter_count:,} |
| Text encoder | `{encoder_name}`, {text_dim:,} dimensions |
| Pretrained image networks used in training | {backbones} |

## Limits

It generates only what its training images showed, and inherits their biases and terms of use. A model trained on few
images can reproduce them: `hdgan evaluate MODEL --data PATH --metrics copying` checks that.
"""
PLUGIN_NOTE_TEMPLATE = """
The {kind} `{name}` requires the plugin `{module}`, whose code is not in this directory. Install it or put its file in
the working directory, and pass `--plugin {module}`. In Python, import it before `hdgan.load`.
"""


def export_for_hub(model: TextToImagePipeline, output_directory: OutputDirectory, half: bool = False) -> None:
    """Write `model` and its model card. They include no captions, images, paths or commands of its run."""
    create_model_directory(model, output_directory, half, partial(_format_model_card, model))


def _format_model_card(model: TextToImagePipeline, metadata: ModelMetadata) -> str:
    generator_name, encoder_name = metadata.model.generator, metadata.text["encoder"]
    components = [
        ("generator", generator_name, _get_plugin_module(GENERATORS[generator_name])),
        ("text encoder", encoder_name, _get_plugin_module(type(model.encoder))),
    ]
    plugins = [{"kind": kind, "name": name, "module": module} for kind, name, module in components if module]
    prompt = '"a caption"' if model.encoder.can_encode_text else "--embeddings FILE.npy"
    return MODEL_CARD_TEMPLATE.format(
        top_scale=model.scales[-1],
        arguments=" ".join([prompt, *sorted({f"--plugin {plugin['module']}" for plugin in plugins})]),
        plugin_notes="".join(map(PLUGIN_NOTE_TEMPLATE.format_map, plugins)),
        scales=", ".join(map(str, model.scales)),
        parameter_count=sum(parameter.numel() for parameter in model.generator.parameters()),
        encoder_name=encoder_name,
        text_dim=model.encoder.dim,
        backbones=", ".join(model.trained_against) or "None",
    )


def _get_plugin_module(component: object) -> str | None:
    """Return the name of the module that defines the class or function `component`, or None if it is built in."""
    # `load_plugins` appends " (DIRECTORY)" to a file's name if another module has that name. The path is private.
    module = component.__module__.partition(" (")[0]
    return None if is_builtin_module(module) else module
