import json
import shutil

import numpy as np
import pytest
from PIL import Image

TEST_SPLIT_OVERRIDE = "data.test_share=0.4"
MARKUP = "<script>throw 1</script>"


@pytest.fixture
def real_image_directory(dataset, tmp_path):
    """The test images as samples, in reverse order. Sample 0 is a red training image with a blue caption."""
    directory, test, lines = tmp_path / "samples", dataset.test, []
    directory.mkdir()
    indices = np.arange(len(test))[::-1]
    assert dataset.classes[test.labels[indices[0]]] == "red"
    for sample_index, (index, pixels) in enumerate(zip(indices, test.get_center_crops(indices, 32), strict=True)):
        if sample_index == 0:
            index, pixels = 0, dataset.train.get_center_crops(np.array([len(dataset.train) - 1]), 32)[0]
        Image.fromarray(pixels.transpose(1, 2, 0)).save(directory / f"{sample_index:03}.png")
        caption = MARKUP if sample_index in (1, 2) else test.captions[test.caption_offsets[index]]
        lines.append({"file_name": f"{sample_index:03}.png", "caption": caption, "source_image": test.names[index]})
    (directory / "manifest.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return directory


def test_report_explains_unavailable_sections_and_never_overwrites(
    real_image_directory, pattern_dataset, run_cli, monkeypatch, tmp_path
):
    (real_image_directory / "manifest.jsonl").unlink()
    monkeypatch.chdir(tmp_path)
    command = (
        "evaluate",
        real_image_directory,
        "--data",
        pattern_dataset,
        "--device",
        "cpu",
        "--metrics",
        "ms_ssim",
        "--report",
    )
    run_cli(*command)
    page = (tmp_path / "evaluation.html").read_text(encoding="utf-8")
    assert page.count("Unavailable:") == 4
    assert "needs a manifest.jsonl" in page
    assert "already exists" in run_cli(*command, expect_error=True)
    assert (tmp_path / "evaluation.html").read_text(encoding="utf-8") == page


@pytest.mark.slow
def test_report_of_a_directory_shows_its_failures_in_a_browser(
    real_image_directory, dataset, pattern_dataset, run_cli, page, tmp_path
):
    path = tmp_path / "reports" / "report.html"
    options = "--device", "cpu", "--metrics", "fid", "--report", path, "--json"
    result = json.loads(
        run_cli("evaluate", real_image_directory, "--data", pattern_dataset, TEST_SPLIT_OVERRIDE, *options)
    )
    page.goto(shutil.copy(path, tmp_path / "moved.html").as_uri())

    assert page.locator("#scores tr th:first-child").all_inner_texts() == ["metric", *result["metrics"]]
    worst_class = page.locator("#classes tr").nth(1).locator("th, td").all_inner_texts()
    assert worst_class[0] == "blue"
    assert worst_class[2] == f"{result['metrics']['class_accuracy']['details']['classes']['blue']:.3f}"
    assert dataset.test.names[0] in page.locator("#worst figure", has_text="sample 0").inner_text()
    for figure in page.locator("#best figure").all():  # Each of these samples is the real image of its caption.
        sample, real = (image.get_attribute("src") for image in figure.locator("img").all())
        assert sample == real
    assert page.locator("#nearest figcaption small").first.inner_text() == dataset.train.names[-1]
    assert MARKUP in page.locator("#repeated figcaption span").all_inner_texts()
    assert set(page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")) == {32}


@pytest.mark.slow
def test_report_of_a_model_fits_a_narrow_browser(pattern_run, run_cli, page, tmp_path):
    run_cli("evaluate", pattern_run, "--device", "cpu", "--metrics", "kid", "--report", tmp_path / "report.html")
    page.set_viewport_size({"width": 400, "height": 800})
    page.goto((tmp_path / "report.html").as_uri())
    counts = {name: page.locator(f"#{name} img").count() for name in ("best", "worst", "repeated", "nearest")}
    assert counts == {"best": 16, "worst": 16, "repeated": 32, "nearest": 24}
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
