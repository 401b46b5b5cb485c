"""Reading a corrupt file returns a value or raises UserError, never another exception."""

import random
import shutil
from pathlib import Path

import pytest
import torch

import hdgan
from benchmarks import baseline
from hdgan.data.config import DataConfig
from hdgan.data.prepare import prepare_dataset
from hdgan.evaluation.result import Result
from hdgan.inference.convert_official import convert_official_checkpoint
from hdgan.studies.study import BUILTIN_STUDY_DIRECTORY, read_study
from hdgan.training.logger import read_metrics_log
from hdgan.training.run import RunDirectory
from tests.helpers import write_patch_dataset
from tests.inference.helpers import make_official_state_dict

MUTATION_COUNT = 150
MAX_EDGE_DISTANCE = 4000  # In bytes. A large file has its header and its index at the ends.
FUZZ_TOKENS = [
    b"",
    b"\0",
    b"\xff",
    b"\n",
    b'"',
    b",",
    b"[",
    b"{",
    b"-",
    b"null",
    b"1e999",
    b"9" * 30,
    b": ",
    b"*a",
    b"../",
]
# Each returns the entries that replace one entry of a state dict.
ENTRY_MUTATIONS = {
    "remove": lambda key, tensor: {},
    "rename": lambda key, tensor: {key.replace(".", "_", 1): tensor},
    "duplicate": lambda key, tensor: {key: tensor, f"module.{key}": tensor},
    "add_stage_prefix": lambda key, tensor: {f"generator_256.{key}": tensor},
    "add_dimension": lambda key, tensor: {key: tensor[None]},
    "remove_row": lambda key, tensor: {key: tensor[1:]},
    "empty": lambda key, tensor: {key: tensor[..., :0]},
    "complex": lambda key, tensor: {key: tensor.cfloat()},
    "sparse": lambda key, tensor: {key: tensor.to_sparse()},
    "meta": lambda key, tensor: {key: tensor.to("meta")},
    "overflow": lambda key, tensor: {key: tensor.double() + 1e300},
    "list": lambda key, tensor: {key: [tensor]},
}


@pytest.fixture
def stored_run(tmp_path):
    """A copy of the example run of the latest format."""
    return shutil.copytree(max((Path(__file__).parent / "formats").glob("[0-9]*/run")), tmp_path / "run")


def count_rejected_mutations(path, read_file):
    """Return the number of random mutations of the valid file `path` for which `read_file()` raises UserError."""
    original_content, rng, rejected_count = path.read_bytes(), random.Random(0), 0
    read_file()
    for _ in range(MUTATION_COUNT):
        content = bytearray(original_content)
        for _ in range(rng.randint(1, 3)):
            max_offset = min(len(content), MAX_EDGE_DISTANCE)
            offset = rng.randrange(-max_offset, max_offset)
            content[offset : offset + rng.randrange(5) or None] = rng.choice([*FUZZ_TOKENS, rng.randbytes(1)])
        path.write_bytes(content)
        try:
            read_file()
        except hdgan.UserError:
            rejected_count += 1
    return rejected_count


@pytest.mark.parametrize(
    ("pattern", "read_file"),
    [
        ("config.yaml", lambda run, _: RunDirectory(run).read_config()),
        ("checkpoints/*.pt", lambda run, _: RunDirectory(run).load_latest_checkpoint()),
        ("model/config.json", lambda run, _: hdgan.load(run).generate("red")),
        ("model/model.safetensors", lambda run, _: hdgan.load(run).generate("red")),
        ("model/text.safetensors", lambda run, _: hdgan.load(run).generate("red")),
        ("evaluations/*/*.json", lambda _, path: Result.read(path)),
    ],
)
def test_fuzz_run_file_readers(stored_run, pattern, read_file):
    path = next(stored_run.glob(pattern))
    assert count_rejected_mutations(path, lambda: read_file(stored_run, path)) > 0


def test_fuzz_metrics_log_reader_skips_corrupt_rows(stored_run):
    row_counts = []

    def read_log():
        rows = list(read_metrics_log(RunDirectory(stored_run)))
        assert all(isinstance(row["step"], int | float) for row in rows)
        row_counts.append(len(rows))

    assert count_rejected_mutations(stored_run / "metrics.jsonl", read_log) == 0
    assert min(row_counts) < row_counts[0]


def test_fuzz_study_reader(tmp_path):
    path = shutil.copyfile(BUILTIN_STUDY_DIRECTORY / "scales.yaml", tmp_path / "study.yaml")
    assert count_rejected_mutations(path, lambda: read_study(str(path))) > 0


@pytest.mark.parametrize("is_zip", [False, True])
def test_fuzz_state_dict_reader(tmp_path, is_zip):
    path = tmp_path / "G.pth"
    torch.save(make_official_state_dict(baseline.Generator(16)), path, _use_new_zipfile_serialization=is_zip)
    assert count_rejected_mutations(path, lambda: convert_official_checkpoint(path)) > 0


@pytest.mark.parametrize("mutation_name", ENTRY_MUTATIONS)
def test_fuzz_state_dict_conversion(tmp_path, mutation_name):
    state, path = make_official_state_dict(baseline.Generator(16)), tmp_path / "G.pth"
    # The config is inferred from the first three keys. The others are a random sample.
    keys = ["condEmbedding.linear.weight", "vec_to_tensor.out.0.weight", "scale_4.0.res_block.0.1.weight"]
    weight_keys = [key for key in state if key.startswith("scale_") and state[key].is_floating_point()]
    for key in keys + random.Random(mutation_name).sample(weight_keys, 3):
        other_entries = {other_key: tensor for other_key, tensor in state.items() if other_key != key}
        torch.save(other_entries | ENTRY_MUTATIONS[mutation_name](key, state[key]), path)
        with pytest.raises(hdgan.UserError, match=r"G\.pth"):
            convert_official_checkpoint(path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", 'file_name,text,label\nred/0.png,"a red, flat patch",1\nblue/0.png,a blue patch,2\n'),
        ("metadata.jsonl", '{"file_name": "red/0.png", "text": ["red", "a patch"], "label": 1, "split": "train"}\n'),
        ("captions.txt", "red/0.png#0\ta red patch\nblue/0.png#0\ta blue patch\n"),
        ("captions.json", '{"red/0.png": ["a red patch"], "blue/0": {"caption": "a blue patch"}}'),
        (
            "a.json",
            '{"images": [{"id": 1, "file_name": "red/0.png"}], "annotations": [{"image_id": 1, "caption": "a"}]}',
        ),
    ],
)
def test_fuzz_table_reader(tmp_path, name, content):
    (write_patch_dataset(tmp_path, per_class=1) / name).write_text(content)
    for sidecar_path in tmp_path.glob("*/*.txt"):
        sidecar_path.unlink()
    assert count_rejected_mutations(tmp_path / name, lambda: prepare_dataset(DataConfig(path=str(tmp_path)), 8)) > 0
