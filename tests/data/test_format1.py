"""`data.reader_version=1` gives the datasets of the first release. The expected keys come from that release."""

import pytest


def list_sidecars(*directories):
    names = [f"{directory}/{index}" for directory in directories for index in range(5)]
    return {f"{name}.png": seed for seed, name in enumerate(names)} | {f"{name}.txt": f"text {name}" for name in names}


def format_rows(header, template):
    return "\n".join([*header, *(template.format(f"a/{index}.png") for index in range(5))])


IMAGE_SEEDS = {f"a/{index}.png": index for index in range(5)}
FILES_BY_CASE = {
    "val_and_test": list_sidecars("train", "val", "test"),
    "suffixed_directories": list_sidecars("train_images", "test_images"),
    "duplicates": list_sidecars("a", "b") | {f"b/{index}.png": index for index in range(5)},
    "split_lists": list_sidecars("a", "b") | {"test.txt": "a/0.png\na/1.png"},
    "uncaptioned_directory": list_sidecars("a/x", "a/y") | {"logo.png": 99},
    "caption_files": list_sidecars("a") | {"a/0.caption": "other", "a/1.png.txt": "preferred"},
    "table_and_sidecars": list_sidecars("a") | {"metadata.csv": format_rows(["file,text"], "{},table")},
    "two_tables": IMAGE_SEEDS | {f"{name}.csv": format_rows(["file,text"], f"{{}},{name}") for name in ("new", "old")},
    "two_columns": IMAGE_SEEDS | {"metadata.csv": format_rows(["file,description,text"], "{},one,two")},
    "extra_columns": IMAGE_SEEDS | {"metadata.csv": format_rows([], "{},one,two")},
    "lemmas": IMAGE_SEEDS | {f"F.{name}.txt": format_rows([], f"{{}}#0\t{name}") for name in ("token", "lemma.token")},
    "nested_table": list_sidecars("a", "b")
    | {"metadata.csv": format_rows(["file,text"], "{},top"), "b/metadata.csv": "file,text\n0.png,nested"},
}
DATASET_KEYS_BY_CASE = {
    "val_and_test": "3c1e90e5aee23952a8c593bf",
    "suffixed_directories": "de4ce009a18cc6a9cb4dfddf",
    "duplicates": "b53db791e2111f0b3d5fc38e",
    "split_lists": "ce9f440c3a8b0d04c495cee9",
    "uncaptioned_directory": "b784549b2b8250c0def1148a",
    "caption_files": "97239a21f1218a8d21fa5f63",
    "table_and_sidecars": "1b99f18c12e7722b0c64269e",
    "two_tables": "de90e3a3c894364573cba9fb",
    "two_columns": "d9cb069bda35dcdd13c0fdda",
    "extra_columns": "4d3d235f74800fcf8ed8b333",
    "lemmas": "de3b3f8f3fe30ce91c431ffb",
    "nested_table": "24ff42308de30955f8f1b642",
}


@pytest.mark.parametrize("name", FILES_BY_CASE)
def test_reader_version_1_reproduces_the_dataset(write_file, load_dataset, name):
    for file_name, content in FILES_BY_CASE[name].items():
        write_file(file_name, content)
    assert load_dataset(reader_version=1, test_share=0.3).key == DATASET_KEYS_BY_CASE[name]
