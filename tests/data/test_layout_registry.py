import json
from dataclasses import replace
from pathlib import Path

import pytest

from hdgan.data.config import DataConfig
from hdgan.data.layouts.registry import LAYOUTS, register_layout
from hdgan.data.prepare import with_dataset_path
from hdgan.data.records import Record
from hdgan.runtime.errors import UserError
from tests.helpers import run_cli_process

PLUGIN_TEMPLATE = """
from hdgan.data.layouts.registry import register_layout
from hdgan.data.records import Record

@register_layout("pairs", matches="*.pairs")
def read_records(context):
    for line in context.read_text("index.pairs").splitlines():
        name, caption = line.split("=")
        yield Record(name, context.find_image(name), [caption.{method}()])
"""


@pytest.fixture(autouse=True)
def _restore_registry(monkeypatch):
    for attribute in ("_components", "_module_names"):
        monkeypatch.setattr(LAYOUTS, attribute, dict(getattr(LAYOUTS, attribute)))


def test_prepare_detects_a_plugin_layout_and_tracks_its_code_and_files(write_images, write_file, root, tmp_path):
    write_images("a.png")
    plugin = tmp_path / "pairs.py"
    for method, caption, expected in (
        ("upper", "cat", "CAT"),
        ("capitalize", "cat", "Cat"),
        ("capitalize", "ox", "Ox"),
    ):
        plugin.write_text(PLUGIN_TEMPLATE.format(method=method))
        write_file("index.pairs", f"a.png={caption}")
        summary = json.loads(run_cli_process("prepare", root, "--plugin", plugin, "--json").stdout)
        assert (summary["layout"], summary["examples"]) == ("pairs", [expected])


def test_layouts_without_matches_are_selected_by_name(write_sidecars, read_captions):
    write_sidecars(1)
    for name in ("first", "second"):
        register_layout(name)(lambda context, name=name: [Record("0.png", context.find_image("0.png"), [name])])
    assert read_captions(layout="first") == {"train": {"0.png": ["first"]}}
    assert read_captions(layout="second") == {"train": {"0.png": ["second"]}}
    assert read_captions() == {"train": {"0.png": ["picture 0", "number 0"]}}


def test_plugin_layout_names_its_required_files(load_dataset, write_images):
    write_images("a.png")
    register_layout("pairs", matches="*.pairs")(lambda context: [])
    with pytest.raises(UserError, match=r"It needs \*\.pairs\.$"):
        load_dataset(layout="pairs")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"captions": "a cat"}, "captions must be a list"),
        ({"image": Path("a.png")}, "find_image"),
        ({"split": "dev"}, "split must be"),
        ({"label": 3}, "label must be"),
        ({"label": "cat"}, "on all records or on none"),
    ],
)
def test_plugin_layout_rejects_an_invalid_record(write_images, load_dataset, changes, message):
    write_images("a.png")

    @register_layout("invalid")
    def read_records(context):
        record = Record("a.png", context.find_image("a.png"), ["a cat"])
        return [record, replace(record, **changes)]

    with pytest.raises(UserError, match=message):
        load_dataset(layout="invalid")


@pytest.mark.parametrize(("name", "message"), [("table", "reserved"), ("flowers", "already registered")])
def test_register_layout_rejects_a_used_name(name, message):
    with pytest.raises(UserError, match=message):
        register_layout(name)(lambda context: [])


def test_with_dataset_path_names_an_unregistered_layout(tmp_path):
    with pytest.raises(UserError, match=r"'absent'.*--plugin"):
        with_dataset_path(DataConfig(layout="absent"), str(tmp_path))
