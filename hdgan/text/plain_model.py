"""A Hugging Face text model without a sentence-transformers configuration, such as BERT, T5 or a CLIP text tower."""

from itertools import batched
from pathlib import Path

import torch
from torch import Tensor

DEFAULT_MAX_TOKENS = 512
CLIP_MODEL_TYPES = ("clip", "clip_text_model")


class PlainTextModel:
    """Mean pooling of the last hidden states; for CLIP, the end-of-text state.

    The attributes and `encode` match the subset of `SentenceTransformer` that `LibraryModel` uses.
    """

    def __init__(self, directory: Path, device: torch.device) -> None:
        import transformers

        options = {"local_files_only": True, "trust_remote_code": False}
        config = transformers.AutoConfig.from_pretrained(directory, **options)
        self._is_clip = config.model_type in CLIP_MODEL_TYPES
        if self._is_clip:
            model_class, config = transformers.CLIPTextModel, config.get_text_config()
        elif type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:  # For T5, the encoder alone.
            model_class = transformers.AutoModelForTextEncoding
        else:
            model_class = transformers.AutoModel
        network, loading_info = model_class.from_pretrained(
            directory, config=config, use_safetensors=True, output_loading_info=True, **options
        )
        if missing := sorted(key for key in loading_info["missing_keys"] if not key.startswith("pooler.")):
            raise ValueError(f"its weights lack {missing[0]}")
        if network.main_input_name != "input_ids":
            raise ValueError(f"{config.model_type} is not a text model")
        self._network = (network.get_encoder() if network.config.is_encoder_decoder else network).eval()
        self._network.to(device, torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(directory, padding_side="right", **options)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token  # GPT-2 has none.
        position_count = getattr(config, "max_position_embeddings", DEFAULT_MAX_TOKENS)
        self.max_seq_length = min(self.tokenizer.model_max_length, position_count, DEFAULT_MAX_TOKENS)

    @torch.no_grad()
    def encode(self, captions: list[str], batch_size: int, **_: object) -> Tensor:
        """N captions -> N x hidden size"""
        return torch.cat([self._encode_batch(list(batch)) for batch in batched(captions, batch_size)])

    def _encode_batch(self, captions: list[str]) -> Tensor:
        inputs = self.tokenizer(
            captions, padding=True, truncation=True, max_length=self.max_seq_length, return_tensors="pt"
        ).to(self._network.device)
        outputs = self._network(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
        if self._is_clip:
            return outputs.pooler_output
        mask = inputs["attention_mask"][..., None]
        return (outputs.last_hidden_state.float() * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)
