"""Each caption format, and the errors for ambiguous or malformed sources."""

import io
import json
import tarfile

import pytest

from hdgan.runtime.errors import UserError

IMAGE_NAMES = ("images/a.jpg", "images/b.jpg")
EXPECTED_CAPTIONS = {"train": {"a.jpg": ["a red, round café"], "b.jpg": ["blue"]}}
RED_CAPTION = "a red, round café"
CAPTION_ROWS = [{"image": "a.jpg", "caption": RED_CAPTION}, {"image": "b.jpg", "caption": "blue"}]
COCO_DOCUMENT = {
    "info": {"description": "shapes"},
    "images": [{"id": 7, "file_name": "a.jpg"}, {"id": 8, "file_name": "b.jpg"}],
    "annotations": [{"id": 1, "image_id": 8, "caption": "blue"}, {"id": 2, "image_id": 7, "caption": RED_CAPTION}],
}
FILES_BY_FORMAT = {
    "coco": {"annotations/any name.json": json.dumps(COCO_DOCUMENT)},
    "array": {"data.json": json.dumps(CAPTION_ROWS)},
    "wrapped_array": {"data.json": json.dumps({"version": 1, "licenses": [{"name": "x"}], "data": CAPTION_ROWS})},
    "pairs": {"data.json": json.dumps([["a.jpg", RED_CAPTION], ["b.jpg", "blue"]])},
    "lines_named_json": {"data.json": "\n".join(map(json.dumps, CAPTION_ROWS))},
    "lines": {"data.ndjson": "\n".join(map(json.dumps, CAPTION_ROWS))},
    "map": {"data.json": json.dumps({"images/a.jpg": RED_CAPTION, "b.jpg": ["blue"]})},
    "stem_map": {"meta_cap.json": json.dumps({"a": {"caption": RED_CAPTION}, "b": {"caption": "blue"}})},
    "caption_files": {"images/a.caption": RED_CAPTION, "images/b.caption": "blue"},
    "json_sidecars": {"images/a.json": json.dumps(CAPTION_ROWS[0]), "images/b.json": json.dumps(CAPTION_ROWS[1])},
    "sibling_directory": {"text/a.txt": RED_CAPTION, "text/b.txt": "blue", "labels/a.txt": "0 0.5 0.5 0.1 0.1"},
    "colon": {"captions.txt": f"images/a.jpg : {RED_CAPTION}\nimages/b.jpg : blue"},
    "headerless": {"list.csv": f'a.jpg,"{RED_CAPTION}",\nb.jpg,blue,\n'},
    "headerless_stems": {"captions.txt": f"a\t {RED_CAPTION}\nb\t blue"},
    "boolean_column": {"data.json": json.dumps([row | {"text_detected": True} for row in CAPTION_ROWS])},
    "row_number_keys": {"data.json": json.dumps({"b": CAPTION_ROWS[0], "a": CAPTION_ROWS[1]})},
    "title_column": {"data.csv": f"filepath\ttitle\nimages/a.jpg\t{RED_CAPTION}\nimages/b.jpg\tblue"},
    "suffixed_file_column": {"metadata.csv": f"photo_file_name;text\na.jpg;{RED_CAPTION}\nb.jpg;blue"},
    "numeric_columns": {
        "metadata.csv": f"file_name;caption #;caption_id;caption\na.jpg;1;x;{RED_CAPTION}\nb.jpg;1;y;blue"
    },
    "equal_sources": {"data.json": json.dumps(CAPTION_ROWS), "images/a.txt": RED_CAPTION, "images/b.txt": " blue\n"},
    "flickr8k": {
        "text/Flickr8k.token.txt": f"a.jpg#0\t{RED_CAPTION}\nc.jpg.1#0\tno image\nb.jpg#0\tblue",
        "text/Flickr8k.lemma.token.txt": "a.jpg#0\ta lemma\nb.jpg#0\tblue",
        "text/ExpertAnnotations.txt": "a.jpg\tb.jpg#2\t1\t1\t1",
        "text/readme.txt": "a.jpg is café".encode("cp1252"),
    },
}


@pytest.fixture
def write_tar(write_file):
    """Write a tar file whose members are text, or for an integer that seed's image."""

    def write_test_files(name, members):
        with tarfile.open(write_file(name, b""), "w") as archive:
            for member_name, value in members.items():
                path = write_file(f".scratch/{member_name}", value)
                member = tarfile.TarInfo(f"./{member_name}")
                member.size = path.stat().st_size
                archive.addfile(member, io.BytesIO(path.read_bytes()))

    return write_test_files


@pytest.fixture
def write_parquet(write_file):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    return lambda name, rows: parquet.write_table(pyarrow.Table.from_pylist(rows), write_file(name, b""))


@pytest.mark.parametrize("files", FILES_BY_FORMAT.values(), ids=FILES_BY_FORMAT)
def test_sources_give_the_same_records(write_images, write_file, read_captions, files):
    write_images(*IMAGE_NAMES)
    for name, content in files.items():
        write_file(name, content)
    assert read_captions() == EXPECTED_CAPTIONS


def test_karpathy_json_gives_raw_captions_and_splits(write_images, write_file, read_captions):
    write_images("val2014x/a.jpg", "val2014x/b.jpg", "val2014x/c.jpg")
    images = [
        {"filepath": "val2014x", "filename": f"{stem}.jpg", "split": split, "sentences": [{"tokens": [], "raw": stem}]}
        for stem, split in (("a", "restval"), ("b", "val"), ("c", "test"))
    ]
    write_file("dataset_coco.json", json.dumps({"images": images, "dataset": "coco"}))
    assert read_captions() == {"train": {"a.jpg": ["a"]}, "val": {"b.jpg": ["b"]}, "test": {"c.jpg": ["c"]}}


def test_nested_tables_refer_to_their_own_directory(write_images, write_file, read_captions, load_dataset):
    write_images("a.jpg", "b.jpg", "more/a.jpg")
    write_file("metadata.csv", "file_name,text\na.jpg,top")
    write_file("more/metadata.csv", "file_name,text\na.jpg,nested\nb.jpg,deleted image")
    assert read_captions() == {"train": {"a.jpg": ["top"], "more/a.jpg": ["nested"]}}
    assert load_dataset().caption_source == "metadata.csv (column text); more/metadata.csv (column text)"


def test_parquet_metadata_names_image_files(write_images, write_parquet, read_captions):
    write_images(*IMAGE_NAMES)
    write_parquet("metadata.parquet", [{"file_name": row["image"], "text": row["caption"]} for row in CAPTION_ROWS])
    assert read_captions() == EXPECTED_CAPTIONS


def test_parquet_keeps_duplicates_in_their_published_splits(write_file, write_parquet, load_dataset):
    images = [{"bytes": write_file(".scratch/a.png", seed).read_bytes(), "path": None} for seed in range(2)]
    write_parquet("data/train-0.parquet", [{"image": image, "text": "red"} for image in images])
    write_parquet("data/test-0.parquet", [{"image": images[0], "text": "red"}])
    dataset = load_dataset()
    assert (len(dataset.train), len(dataset.test), dataset.duplicate_count) == (2, 1, 1)


def test_img2dataset_shards_are_not_classes(write_file, write_parquet, load_dataset):
    for shard in ("00000", "00001"):
        rows = [{"key": f"{shard}000{index}", "caption": f"image {index}", "status": "success"} for index in range(2)]
        write_parquet(f"{shard}.parquet", rows)
        write_file(f"{shard}/{shard}0000.jpg", int(shard))
        write_file(f"{shard}/{shard}0000.txt", "image 0")
        write_file(f"{shard}/{shard}0000.json", json.dumps(rows[0]))
    dataset = load_dataset(test_share=0)
    assert (dataset.classes, dataset.train.captions, dataset.skipped_caption_count) == ([], ["image 0"] * 2, 2)


def test_tar_shards_give_the_same_pixels_as_files(write_tar, write_file, load_dataset):
    members = {"a.jpg": 0, "a.txt": RED_CAPTION, "b.png": 1, "b.txt": "blue", "c.txt": "no image"}
    for name, value in members.items():
        write_file(f"files/{name}", value)
    write_tar("shards/00000.tar", {**members, "b.json": '{"caption": "blue"}'})
    files, shards = load_dataset("files"), load_dataset("shards")
    assert (shards.layout, shards.key, shards.skipped_caption_count) == ("webdataset", files.key, 1)
    assert shards.train.image_hashes.tolist() == files.train.image_hashes.tolist()
    assert len(load_dataset().train) == 2  # The archive and its unpacked copy are the same images.


def test_tar_shard_names_give_splits(write_tar, read_captions):
    write_tar("train-0.tar", {"a.jpg": 0, "a.json": '{"caption": "red"}'})
    write_tar("test-0.tar", {"a.jpg": 1, "a.txt": "blue"})
    assert read_captions() == {"train": {"a.jpg": ["red"]}, "test": {"a.jpg": ["blue"]}}


def test_tar_shard_rejects_disagreeing_members(write_tar, read_captions):
    write_tar("0.tar", {"a.jpg": 0, "a.txt": "red", "a.json": '{"caption": "blue"}'})
    with pytest.raises(UserError, match=r"\.txt and \.json.*data\.caption_column"):
        read_captions()
    assert read_captions(caption_column="txt") == {"train": {"a.jpg": ["red"]}}
    assert read_captions(caption_column="caption") == {"train": {"a.jpg": ["blue"]}}


@pytest.mark.parametrize("size", [1024, 1100])
def test_tar_shard_rejects_truncation(write_tar, root, load_dataset, size):
    write_tar("0.tar", {"a.png": 0, "a.txt": "red"})
    (root / "0.tar").write_bytes((root / "0.tar").read_bytes()[:size])
    with pytest.raises(UserError, match=r"0\.tar is not a complete"):
        load_dataset()


@pytest.mark.parametrize(
    ("files", "message", "settings"),
    [
        (
            {"old.csv": "file,text\na.jpg,old", "new.csv": "file,text\na.jpg,red"},
            r"new\.csv and old\.csv.*data\.captions",
            {"captions": "new.csv"},
        ),
        ({"metadata.csv": "file,text\na.jpg,old", "a.txt": "red"}, r"metadata\.csv and \*\.txt", {"captions": "*.txt"}),
        ({"a.caption": "red", "a.txt": "tags"}, r"\*\.caption and \*\.txt", {"captions": "*.caption"}),
        ({"en/a.txt": "red", "de/a.txt": "rot"}, r"de/\*\.txt and en/\*\.txt", {"captions": "en"}),
        (
            {"metadata.csv": "file,description,text\na.jpg,red,OPEN"},
            r"description, text.*data\.caption_column",
            {"caption_column": "description"},
        ),
        (
            {"data.json": '[{"image": "a.jpg", "caption": "old", "blip_caption": "red"}]'},
            "caption, blip_caption",
            {"caption_column": "blip_caption"},
        ),
        ({"data.csv": "file,colour\na.jpg,red"}, r"data\.caption_column", {"caption_column": "colour"}),
        (
            {"metadata.csv": "mask_file_name,rgb_file_name,text\nm.png,a.jpg,red"},
            r"data\.image_column",
            {"image_column": "rgb_file_name"},
        ),
    ],
)
def test_ambiguity_is_an_error_that_a_setting_resolves(write_file, read_captions, files, message, settings):
    for name, content in {"a.jpg": 0, **files}.items():
        write_file(name, content)
    with pytest.raises(UserError, match=message):
        read_captions()
    assert read_captions(**settings) == {"train": {"a.jpg": ["red"]}}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"data.csv": "a.jpg,red,shape,train\nb.jpg,blue,shape,test"}, "no header"),
        ({"data.csv": "file,text,split\na.jpg,red,train\na.jpg,red,test"}, "two splits: train.*test.*line 3"),
        ({"a.txt": "red", "train.txt": "a", "test.txt": "a.jpg"}, r"two splits: test in test\.txt.*train\.txt"),
        ({"data.csv": "file,text,split\na.jpg,red,train\ntest/c.jpg,red,train", "test/c.jpg": 2}, "by its directory"),
        ({"data.csv": "file,text\na.jpg,red".encode("utf-16-le")}, "NUL.*UTF-8"),
        ({"data.csv": "file,text\na.jpg,red".encode("utf-16")}, "UTF-8"),
        ({"a.txt": "red".encode("utf-16-le"), "b.txt": "blue".encode("utf-16-le")}, "NUL.*UTF-8"),
        ({"data.json": '{"a.jpg": "r\\u0000e\\u0000d"}'}, "NUL"),
        ({"data.json": '{"a.jpg": "red", "a.jpg": "blue"}'}, "repeats the key 'a.jpg'"),
        ({"data.csv": "file,text_detected\na.jpg,True"}, "no column 'caption'"),
        ({"data.csv": "file,text"}, r"data\.csv is empty"),
        ({"data.json": '{"a.jpg": "red",'}, "not valid JSON"),
        ({"metadata.csv": "file,text\nz.jpg,red"}, "no image matches 'z.jpg'"),
    ],
)
def test_malformed_source_is_rejected_with_its_cause(write_images, write_file, load_dataset, files, message):
    write_images("a.jpg", "b.jpg")
    for name, content in files.items():
        write_file(name, content)
    with pytest.raises(UserError, match=message):
        load_dataset()


def test_data_captions_rejects_a_pattern_without_a_match(write_sidecars, load_dataset):
    write_sidecars(2)
    with pytest.raises(UserError, match=r"data\.captions=typo\.csv"):
        load_dataset(captions="typo.csv")


def test_report_counts_every_image_and_row(write_images, write_file, load_dataset):
    write_images(*(f"images/{index}.jpg" for index in range(9)), "unlisted/x.jpg")
    rows = [f"images/{index}.jpg|0|red" for index in range(5)]
    write_file("results.csv", "\n".join(["image|number|comment", *rows, "images/0.jpg|1  cut", "gone.jpg|0|blue"]))
    write_file("old.csv", "file,text\nimages/0.jpg,one\nimages/1.jpg,two")
    dataset = load_dataset(captions="results.csv", test_share=0)
    assert (len(dataset.train), len(dataset.train.captions), dataset.classes) == (5, 5, [])
    assert dataset.skipped_images[-1] == "unlisted/x.jpg: not listed in results.csv (column comment)"
    assert (len(dataset.skipped_images), dataset.skipped_caption_count) == (5, 4)
    assert dataset.skipped_captions[1:] == [
        "results.csv, line 7: no caption",
        "results.csv, line 8: no image matches 'gone.jpg'",
    ]


def test_report_counts_sidecars_without_an_image(write_sidecars, write_file, load_dataset):
    write_sidecars(2, "cats")
    write_file("cats/deleted.txt", "one\ntwo")
    write_file("cats/README.txt", "not a caption")
    assert load_dataset().skipped_captions == ["deleted.txt: no image has the same name (2 captions)"]


def test_report_counts_files_that_a_published_layout_omits(write_images, write_file, load_dataset):
    write_images("train2017/a.jpg", "train2017/b.jpg", "train2017/c.jpg", "test2017/d.jpg")
    annotations = [*COCO_DOCUMENT["annotations"], {"image_id": 99, "caption": "no image"}]
    write_file("annotations/captions_train2017.json", json.dumps(COCO_DOCUMENT | {"annotations": annotations}))
    dataset = load_dataset()
    assert [entry.partition(":")[0] for entry in dataset.skipped_images] == ["train2017/c.jpg", "test2017/d.jpg"]
    assert (dataset.layout, dataset.skipped_caption_count) == ("coco", 1)


def test_generated_images_inside_a_dataset_are_not_data(write_sidecars, write_file, load_dataset):
    write_sidecars(3)
    expected_key = load_dataset().key
    write_file("out/000000.png", 9)
    write_file("out/manifest.jsonl", '{"file_name": "000000.png", "caption": "fake", "seed": 0}')
    assert load_dataset().key == expected_key
    assert load_dataset("out").train.captions == ["fake"]


def test_data_captions_replaces_the_captions_of_a_published_layout(write_images, write_file, read_captions):
    write_images("val2014/a.jpg", "val2014/b.jpg")
    write_file("annotations/captions_val2014.json", json.dumps(COCO_DOCUMENT))
    write_file(
        "annotations/boxes_val2014.json", json.dumps(COCO_DOCUMENT | {"annotations": [{"image_id": 7, "area": 1}]})
    )
    write_file("own.csv", "file,text,split\na.jpg,red,restval\nb.jpg,blue,test")
    assert read_captions(captions="own.csv") == {"train": {"a.jpg": ["red"]}, "test": {"b.jpg": ["blue"]}}


@pytest.mark.parametrize("template", ["images/{}.txt", "text/{}.txt", None])
def test_equal_file_names_in_many_classes_keep_their_captions(write_images, write_file, read_captions, template):
    stems = [f"{label}/0" for label in "abcdefghijkl"]
    write_images(*(f"images/{stem}.png" for stem in stems))
    if template:
        for stem in stems:
            write_file(template.format(stem), stem)
    else:
        write_file("data.json", json.dumps({stem: stem for stem in stems}))
    assert read_captions() == {"train": {f"{stem}.png": [stem] for stem in stems}}
