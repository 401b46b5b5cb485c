"""Unknown tokens are reported or rejected, and long captions are encoded whole."""

import pytest
import torch

from hdgan.runtime.errors import UserError
from hdgan.text.config import TextConfig
from hdgan.text.coverage import MULTILINGUAL_MODEL
from hdgan.text.embeddings import embed_split
from hdgan.text.registry import build_encoder

TEXT_CONFIGS = [TextConfig(encoder=name, features="pixels", steps=2) for name in ("minilm", "word", "char_cnn_rnn")]


@pytest.fixture(scope="module", params=TEXT_CONFIGS, ids=lambda config: config.encoder)
def encoder(request, make_dataset, cpu):
    return build_encoder(request.param, make_dataset(), cpu)


def test_measure_coverage_reports_unknown_tokens(encoder):
    covered, chinese, emoji = encoder.measure_coverage(["A red bar at the top!", "红色的花", "a red bar at the top 🌹"])
    assert covered == ([], 0, True)
    assert "红" in chinese.unknown_tokens
    assert not chinese.is_readable
    assert emoji == (["🌹"], 0, True)


def test_encode_reads_the_end_of_a_long_caption(encoder):
    captions = ["a bar at the top " * 80 + color for color in ("red", "blue")]
    assert all(coverage.truncated_count > 0 for coverage in encoder.measure_coverage(captions))
    untruncated, truncated = (
        encoder.encode(captions, batch_invariant=True, truncate=truncate) for truncate in (False, True)
    )
    assert not torch.allclose(*untruncated, atol=1e-5)
    assert torch.equal(*truncated)


def test_encode_is_independent_of_truncate_for_short_captions(encoder):
    captions = ["a red bar", "a bar at the top " * 11]
    assert torch.equal(encoder.encode(captions), encoder.encode(captions, truncate=True))


def test_embed_split_rejects_unreadable_training_captions(encoder, make_dataset, cpu):
    split = make_dataset(["一朵红色的花开在绿色的草地上 {}"]).train
    with pytest.raises(UserError, match=rf"16 of 16 captions.*草地上 red.*{MULTILINGUAL_MODEL}"):
        embed_split(encoder, split, cpu, TextConfig())
    assert len(embed_split(encoder, split, cpu, TextConfig(max_unreadable_fraction=1))) == 16


def test_embed_split_truncates_on_request(encoder, make_dataset, cpu):
    split = make_dataset(["a bar at the top " * 80 + "{}"]).train
    untruncated, truncated = (embed_split(encoder, split, cpu, TextConfig(truncate=value)) for value in (False, True))
    assert abs(untruncated[0] - untruncated[-1]).max() > 1e-5
    assert abs(truncated[0] - truncated[-1]).max() < 1e-5
