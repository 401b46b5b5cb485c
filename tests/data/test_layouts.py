import json
import pickle

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from hdgan.data.config import DataConfig
from hdgan.data.prepare import prepare_dataset
from hdgan.data.safe_pickle import load_pickle
from hdgan.runtime.errors import UserError
from tests.helpers import TINY_OVERRIDES, read_weight_bytes


def make_captions(index):
    return [f'a "café", number {index}', f"picture; {index}"]


def write_pickles(write_file, directory, **contents):
    for name, value in contents.items():
        name = {"embeddings": "char-CNN-RNN-embeddings", "images": "76images"}.get(name, name)
        write_file(f"{directory}/{name}.pickle", pickle.dumps(value, 2))


def make_embeddings(indices):
    return np.stack([np.full((2, 4), index, np.float32) for index in indices])


@pytest.fixture
def train_and_generate(run_cli, root, tmp_path):
    """Train on a layout through the command, and generate its test captions. Return the run directory."""

    def run_commands(subdirectory, *overrides):
        run, out = (tmp_path / kind / subdirectory for kind in ("runs", "images"))
        settings = [*TINY_OVERRIDES, "train.batch_size=2", "train.max_steps=1", *overrides]
        run_cli("train", "--data", root / subdirectory, "--out", run, *settings)
        run_cli("generate", run, "--data", root / subdirectory, "--out", out)
        assert Image.open(out / "000000.png").size == (16, 16)
        return run

    return run_commands


def test_custom_layouts_give_the_same_dataset(write_file, load_dataset, train_and_generate):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    names = [f"{'ab'[index % 2]}/photo {index}.v2.PNG" for index in range(20)]
    rows = [(name, caption) for index, name in enumerate(names) for caption in make_captions(index)]
    for index, name in enumerate(names):
        write_file(f"folder/{name[:-3]}txt", "\ufeff" + "\r\n\r\n".join(make_captions(index)))
        for layout in ("folder", "jsonl", "csv", "flickr/Images"):
            write_file(f"{layout}/{name}", index)
    write_file(
        "jsonl/metadata.jsonl",
        "\n".join(json.dumps({"file_name": n, "text": make_captions(i)}) for i, n in enumerate(names)),
    )
    write_file(
        "csv/metadata.csv", "file_name,text\n" + "".join('{},"{}"\n'.format(n, c.replace('"', '""')) for n, c in rows)
    )
    write_file("flickr/Flickr8k.token.txt", "".join(f"{name[2:]}#0\t{caption}\n" for name, caption in rows))
    table = [
        {"image": {"bytes": write_file("x.png", names.index(n)).read_bytes(), "path": n[2:]}, "text": c, "label": n[0]}
        for n, c in rows
    ]
    parquet.write_table(pyarrow.Table.from_pylist(table), write_file("parquet/data/train-00000-of-00001.parquet", ""))

    datasets = [load_dataset(layout, layout="folder") for layout in ("folder", "jsonl", "csv", "flickr", "parquet")]
    assert [dataset.layout for dataset in datasets] == ["folder", "table", "table", "table", "parquet"]
    assert len({dataset.key for dataset in datasets}) == 1
    assert (len(datasets[0].train), len(datasets[0].test), datasets[0].classes) == (18, 2, ["a", "b"])
    assert datasets[0].train.captions[:2] == make_captions(0)
    assert load_dataset("flickr/Images").key == datasets[0].key
    assert (
        len({read_weight_bytes(train_and_generate(name)) for name in ("folder", "jsonl", "csv", "flickr", "parquet")})
        == 1
    )


def test_flower_layouts_give_the_same_dataset(write_file, load_dataset, root, train_and_generate, run_cli):
    for split, label, indices in (("train", 21, [3, 1, 2]), ("test", 20, [4, 5])):
        keys = [f"jpg/image_{index:05}" for index in indices]
        for key, index in zip(keys, indices, strict=True):
            for layout in ("official", "attngan"):
                write_file(f"{layout}/{key}.jpg", index)
            for directory in (
                f"official/text_c10/class_{label:05}",
                f"stackgan/text_c10/class_{label:05}",
                "attngan/text/jpg",
            ):
                write_file(f"{directory}/{key[4:]}.txt", "\n".join(make_captions(index)))
        lists = {"filenames": keys, "class_info": [np.int64(label)] * len(keys)}
        images = [np.array(Image.open(root / f"official/{key}.jpg")) for key in keys]
        write_pickles(write_file, f"attngan/{split}", **lists)
        write_pickles(write_file, f"stackgan/{split}", **lists, images=images, embeddings=make_embeddings(indices))

    savemat(root / "official/imagelabels.mat", {"labels": np.ones((1, 8189), np.uint8)})
    official, attngan, stackgan = (load_dataset(name, layout="flowers") for name in ("official", "attngan", "stackgan"))
    assert (len(official.train), len(official.test)) == (3, 2)
    assert official.key == attngan.key == load_dataset("official/jpg").key
    assert (stackgan.layout, stackgan.classes) == ("stackgan", official.classes)
    assert (stackgan.train.names, stackgan.train.captions) == (official.train.names, official.train.captions)
    assert np.array_equal(stackgan.train.images, official.train.images)
    assert stackgan.train.embeddings[:, 0].tolist() == [1, 1, 2, 2, 3, 3]
    assert read_weight_bytes(train_and_generate("official")) == read_weight_bytes(train_and_generate("attngan"))
    run = train_and_generate("stackgan", "text=precomputed")
    assert "--embeddings" in run_cli("generate", run, "a new sentence", "--out", root / "out", expect_error=True)
    (root / "attngan/test/class_info.pickle").unlink()
    assert "test/class_info.pickle" in run_cli("prepare", root / "attngan", expect_error=True)


def test_bird_layouts_give_the_same_dataset(write_file, load_dataset, train_and_generate):
    keys = ["002.Two/Two_0001_1", "002.Two/Two_0002_2", "001.One/One_0001_3"]
    for index, key in enumerate(keys):
        write_file(f"CUB_200_2011/images/{key}.jpg", index)
    write_file("CUB_200_2011/images.txt", "".join(f"{index} {key}.jpg\n" for index, key in enumerate(keys)))
    write_file("CUB_200_2011/image_class_labels.txt", "0 2\n1 2\n2 1\n")
    write_file("CUB_200_2011/bounding_boxes.txt", "0 14.0 9.0 12.0 8.0\n1 30 20 50 50\n2 0 0 40 30\n")
    with pytest.raises(UserError, match=r"has CUB_200_2011/, but not the captions.*README"):
        load_dataset("CUB_200_2011")
    for index, key in enumerate(keys):
        write_file(f"text_c10/{key}.txt", "\n".join(make_captions(index)))
    official = load_dataset()
    # The box's center is (20, 13) and the radius 9, so the crop has the stored size and is not resampled.
    expected = np.array(Image.open(write_file("x.jpg", 0)).crop((11, 4, 29, 22)))
    assert np.array_equal(official.train.images[0], expected)
    assert official.test.names == ["001.One/One_0001_3.jpg"]
    train_and_generate("", "text=char_cnn_rnn", "text.steps=1")

    write_pickles(write_file, "train", filenames=keys[:2])
    write_pickles(write_file, "test", filenames=keys[2:])
    assert (load_dataset().layout, load_dataset().key) == ("attngan", official.key)


def test_coco_layouts_give_the_same_dataset(write_file, load_dataset, train_and_generate):
    for split, indices in (("train", [1, 2, 3]), ("val", [4])):
        names = {index: f"COCO_{split}2014_{index}.jpg" for index in indices}
        for index, name in names.items():
            write_file(f"official/images/{split}2014/{name}", index)
            write_file(f"hdgan/coco_official/{split}2014/{name}", index)
        document = {
            "images": [{"id": index, "file_name": name} for index, name in names.items()],
            "annotations": [
                {"image_id": index, "caption": f" {c}\n"} for index in indices for c in make_captions(index)
            ],
        }
        write_file(f"official/annotations/captions_{split}2014.json", json.dumps(document))
        texts = {name: [*make_captions(index), "one without an embedding"] for index, name in names.items()}
        files = [name.encode() for name in names.values()]
        write_pickles(
            write_file, f"hdgan/{split}", filenames=files, captions=texts, embeddings=make_embeddings(indices)
        )
    official, hdgan = load_dataset("official", layout="coco"), load_dataset("hdgan", layout="coco")
    assert (official.layout, hdgan.layout, len(hdgan.test)) == ("coco", "hdgan_coco", 1)
    assert (official.train.names, official.train.captions) == (hdgan.train.names, hdgan.train.captions)
    assert np.array_equal(official.train.images, hdgan.train.images)
    train_and_generate("official")
    train_and_generate("hdgan", "text=precomputed")


def test_json_reader_skips_a_row_without_a_caption(write_file, load_dataset):
    rows = [{"file_name": write_file(f"{index}.png", index).name, "text": "red"} for index in range(5)]
    del rows[0]["text"]
    write_file("metadata.jsonl", "\n".join(map(json.dumps, rows)))
    assert load_dataset().skipped_images == ["0.png: no caption"]


@pytest.mark.parametrize(("name", "text"), [("captions.txt", "a prompt\n"), ("sources.csv", "url,description\nx,y\n")])
def test_discovery_prefers_sidecars_to_an_unrelated_table(write_sidecars, write_file, load_dataset, name, text):
    write_sidecars(4), write_file(name, text)
    assert load_dataset().layout == "folder"


@pytest.mark.parametrize("tables", [("train.csv", "test.csv"), ("train_captions.csv", "captions-val2.csv")])
def test_table_names_define_splits(write_file, load_dataset, tables):
    for index, (table, directory) in enumerate(zip(tables, ("train", "test"), strict=True)):
        write_file(f"{directory}/0.png", index), write_file(table, f"file_name,text\n0.png,from {directory}")
    assert (load_dataset().train.captions, load_dataset().test.captions) == (["from train"], ["from test"])


def test_table_reader_resolves_prefixed_and_absolute_paths(write_file, load_dataset, root):
    write_file("images/0.png", 0), write_file("images/1.png", 1)
    (link := root.with_name("link")).symlink_to(root)
    write_file("metadata.tsv", f"file_name\ttext\n{root.name}/images/0.png\tred\n{link}/images/1.png\tblue")
    assert load_dataset().train.captions == ["red", "blue"]


def test_nested_directories_define_splits_and_classes(write_sidecars, load_dataset):
    for directory, count in (("train/cat", 3), ("train/dog", 2), ("Validation/dog", 1), ("__MACOSX", 1), (".old", 1)):
        write_sidecars(count, f"wrapper/{directory}")
    dataset = load_dataset()
    assert dataset.classes == ["cat", "dog"]
    assert (dataset.train.labels.tolist(), dataset.test.labels.tolist()) == ([0, 0, 0, 1, 1], [1])


@pytest.mark.parametrize(
    "table",
    [
        '\ufeffFile Name;Caption\r\n0.png;red, round\r\n;\r\n\r\n1.PNG;"blue"\r\n',
        'My photos,,\n\n,image,text\n0,0.png,"red, round"\n1,1,blue\n',
        "image_name| comment_number| comment\n0.png| 0| red, round\n1.png| 0| blue",
        "0.png,red, round\n.\\1.png,blue",
        "image\tcaptions\n0.png\t['red, round']\n1.png\t['blue']",
    ],
)
def test_table_reader_accepts_common_dialects(write_file, load_dataset, table):
    write_file("0.png", 0), write_file("1.png", 1), write_file("captions.txt", table)
    assert load_dataset().train.captions == ["red, round", "blue"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file_name,text\n../0.png,red", "resolves outside"),
        ("file_name,text\n/elsewhere/0.png,red", "resolves outside"),
        ("file_name,text\n..\\0.png,red", "resolves outside"),
        ("file_name,colour\n0.png,red", "no column 'caption'; it has file_name, colour"),
        ("file_name,text\n0.png,red, round", "line 2: more cells"),
        ('file_name,text\n0.png,"red\n0.png,blue', "line 2: unexpected end"),
        ("file_name,text\n0.png,café".encode("cp1252"), "Save it as UTF-8"),
        ("", "no header"),
    ],
)
def test_table_reader_rejects_malformed_tables(write_file, load_dataset, table, message):
    write_file("0.png", 0), write_file("metadata.csv", table)
    with pytest.raises(UserError, match=message):
        load_dataset()


@pytest.mark.parametrize(
    ("files", "layout", "message"),
    [
        (["a.png"], "auto", "images but no captions.*metadata.csv"),
        (["102flowers.tgz"], "auto", "Unpack the archives"),
        (["jpg/image_00001.jpg", "imagelabels.mat"], "auto", "but not the captions.*text_c10"),
        (["train2017/1.jpg"], "auto", "but not annotations/captions_train2017.json"),
        (["a.png", "a.txt"], "birds", "has the layout folder, not birds"),
        (["notes.md"], "birds", "It needs CUB_200_2011/"),
        (["a.png", "a.txt"], "bird", "Unknown data.layout"),
        (["a/imagelabels.mat", "b/train2017/1.jpg"], "auto", "Give one of those in it"),
    ],
)
def test_detection_error_names_the_missing_files(write_file, load_dataset, files, layout, message):
    for name in files:
        write_file(name, "x")
    with pytest.raises(UserError, match=message):
        load_dataset(layout=layout)


@pytest.mark.parametrize(("name", "sizes"), [("flowers", (7034, 1155)), ("birds", (120, 82)), ("coco", (32, 12))])
def test_real_datasets_have_the_expected_sizes(real_data, name, sizes):
    dataset = prepare_dataset(DataConfig(path=str(real_data / name)), 16)
    assert (dataset.layout, len(dataset.train), len(dataset.test), dataset.skipped_images) == (name, *sizes, [])
    assert not any("\ufffd" in caption or "\n" in caption for caption in dataset.train.captions + dataset.test.captions)


def test_real_split_pickles_match_test_classes(real_data):
    from hdgan.data.layouts.birds import TEST_CLASSES

    for split, count in (("train", 8855), ("test", 2933)):
        directory = real_data / "formats/cub_split_pickles" / split
        assert len(load_pickle(directory / "filenames.pickle")) == count
        assert {index in TEST_CLASSES for index in load_pickle(directory / "class_info.pickle")} == {split == "test"}


@pytest.mark.parametrize("form", [list, np.array])
def test_table_reader_parses_the_repr_of_a_caption_list(write_file, load_dataset, form):
    captions = ["a cat's toy", 'a "dog", asleep', "a very long caption " * 4 + "that wraps"]
    cell = str(form(captions)).replace('"', '""')
    write_file("0.png", 0), write_file("metadata.csv", f'file_name,text\n0.png,"{cell}"')
    assert load_dataset().train.captions == captions
