import os
import pickle
import random

import numpy as np
import pytest

from hdgan.data.safe_pickle import load_pickle
from hdgan.runtime.errors import UserError


class Reducible:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def load_pickle_bytes(tmp_path, content):
    (tmp_path / "a.pickle").write_bytes(content)
    return load_pickle(tmp_path / "a.pickle")


@pytest.mark.parametrize("protocol", range(6))
def test_load_pickle_reads_plain_data_and_arrays(tmp_path, protocol):
    arrays = [np.arange(6, dtype=">f4").reshape(2, 3).T, np.arange(200, 206, dtype=np.uint8), np.array(["é", "bc"])]
    loaded = load_pickle_bytes(tmp_path, pickle.dumps({"arrays": arrays, "rest": [np.int64(2), b"x", "é"]}, protocol))
    assert all(map(np.array_equal, loaded["arrays"], arrays, strict=True))
    assert loaded["rest"] == [2, b"x", "é"]


def test_load_pickle_rejects_code(tmp_path):
    with pytest.raises(UserError, match="could run code"):
        load_pickle_bytes(tmp_path, pickle.dumps([Reducible(os.mkdir, (str(tmp_path / "made"),))]))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("value", [np.array([None]), Reducible(np.ndarray, ((10**12,),)), np.empty((10**12, 0))])
def test_load_pickle_rejects_object_arrays_and_oversized_shapes(tmp_path, value):
    with pytest.raises(UserError, match="not a pickle of plain data"):
        load_pickle_bytes(tmp_path, pickle.dumps(value, 2))


def test_load_pickle_memoizes_repeated_lists(tmp_path):
    value = []
    for _ in range(60):
        value = [value, value]
    assert len(load_pickle_bytes(tmp_path, pickle.dumps(value))) == 2


def test_load_pickle_reports_corruption_as_user_error(tmp_path):
    rng, original = random.Random(0), pickle.dumps([np.arange(3), "name", np.float32(1)], 2)
    error_count = 0
    for _ in range(300):
        corrupted = bytearray(original)
        corrupted[rng.randrange(len(original))] = rng.randrange(256)
        try:
            load_pickle_bytes(tmp_path, corrupted)
        except UserError:
            error_count += 1
    assert 150 < error_count < 300  # A changed value, unlike a changed opcode, still loads.
