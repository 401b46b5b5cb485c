import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

import hdgan
from tests.helpers import to_array
from tests.inference.helpers import start_server

create_app = pytest.importorskip("hdgan.inference.playground").create_app
expect = pytest.importorskip("playwright.sync_api").expect

READY_STATUS = "Click an image to download it."


@pytest.fixture(scope="module")
def model(trained_run):
    return hdgan.load(trained_run)


@pytest.fixture
def client(model):
    return create_app(model, "<b>patches</b>").test_client()


@pytest.fixture(scope="module")
def server_url(trained_run):
    with start_server(trained_run) as url:
        yield url


@pytest.fixture
def playground(page, server_url):
    """The page, displaying images of the caption "red"."""
    page.goto(server_url)
    page.get_by_label("Caption", exact=True).fill("red")
    wait_for_images(page)
    return page


def decode_data_urls(urls):
    return to_array(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls)


def wait_for_images(page):
    expect(page.get_by_role("status")).to_have_text(READY_STATUS, timeout=30_000)


def assert_page_displays(page, expected_images):
    wait_for_images(page)
    urls = [image.get_attribute("src") for image in page.locator("figure a:first-child img").all()]
    assert abs(decode_data_urls(urls) - to_array(expected_images)).max() <= 1


def get_slider(page, name):
    return page.get_by_role("slider", name=name, exact=True)


def download_first_image(page):
    wait_for_images(page)
    with page.expect_download() as download:
        page.locator("figure a").first.click()
    return download.value


def test_server_matches_python_api(client, model):
    samples = client.post("/generate", json={"caption": "red", "n": 2, "seed": 3, "truncation": 0.5}).json["samples"]
    assert [image["scale"] for image in samples[0]] == [8, 16]
    actual = decode_data_urls(side_outputs[-1]["url"] for side_outputs in samples)
    np.testing.assert_equal(actual, to_array(model.generate("red", 2, 3, 0.5)))


@pytest.mark.parametrize(
    ("parameters", "status_code"),
    [
        ({"n": 17}, 400),
        ({"seed": -1}, 400),
        ({"caption": " "}, 400),
        ({"interpolation_weight": 2}, 400),
        ({"second_caption": "x" * 10**5}, 413),
    ],
)
def test_server_rejects_invalid_parameters(client, parameters, status_code):
    assert client.post("/generate", json={"caption": "red"} | parameters).status_code == status_code


@pytest.mark.parametrize("path", ["/static/../__init__.py", "/static/%2e%2e/__init__.py", "/config.json"])
def test_server_serves_no_other_files(client, path):
    assert client.get(path).status_code == 404


def test_server_rejects_cross_site_requests(client):
    assert client.get("/").status_code == 200
    assert client.get("/", headers={"Host": "elsewhere.example"}).status_code == 403
    assert client.post("/generate", data='{"caption": "red"}', content_type="text/plain").status_code == 415


def test_server_escapes_the_model_name(client):
    assert "<h1>&lt;b&gt;patches&lt;/b&gt;</h1>" in client.get("/").text


@pytest.mark.slow
def test_page_displays_the_images_of_its_form(playground, model):
    caption = "a red patch, something red <script>throw 1</script>"
    playground.get_by_label("Caption", exact=True).fill(caption)
    assert_page_displays(playground, model.generate(caption, 8))
    expect(playground.locator("figure").first).to_have_text("16 px8 px")

    playground.get_by_label("Seed").fill("5")
    get_slider(playground, "Truncation").fill("0.5")
    playground.get_by_label("Second caption").fill("blue")
    get_slider(playground, "Interpolation").fill("1")
    assert_page_displays(playground, model.generate("blue", 8, 5, 0.5))


@pytest.mark.slow
def test_page_matches_its_form_after_back_navigation(playground, model, server_url):
    playground.get_by_label("Second caption").fill("blue")
    get_slider(playground, "Interpolation").fill("1")
    get_slider(playground, "Truncation").fill("0.5")
    wait_for_images(playground)
    playground.goto(f"{server_url}/static/style.css")
    playground.go_back()
    expect(playground.get_by_label("Second caption")).to_have_value("blue")
    expect(get_slider(playground, "Interpolation")).to_be_enabled()
    expect(playground.locator("[data-value-of]")).to_have_text(["1.00", "0.50"])
    assert_page_displays(playground, model.generate("blue", 8, 0, 0.5))


@pytest.mark.slow
def test_page_marks_images_as_outdated_while_a_request_is_pending(playground, model):
    pending_routes = []
    playground.route("**/generate", lambda route: pending_routes.append(route))
    playground.get_by_label("Caption", exact=True).fill("blue")
    expect(playground.get_by_role("status")).to_have_text("Generating…")
    expect(playground.get_by_label("Generated images")).to_have_attribute("aria-busy", "true")
    expect(playground.locator("figure").first).to_have_css("opacity", "0.25")
    pending_routes.pop().continue_()
    assert_page_displays(playground, model.generate("blue", 8))
    expect(playground.locator("figure").first).to_have_css("opacity", "1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("label", "value", "message"),
    [("Caption", "", "Type a caption"), ("Caption", "crimson", "cannot read"), ("Samples", "99", "16")],
)
def test_page_removes_images_for_invalid_input(playground, label, value, message):
    playground.get_by_label(label, exact=True).fill(value)
    expect(playground.get_by_role("status")).to_contain_text(message)
    expect(playground.locator("figure")).to_have_count(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("handle_route", "message"),
    [(lambda route: route.abort(), "did not respond"), (lambda route: route.fulfill(status=500), "HTTP status 500")],
)
def test_page_reports_server_failure(playground, handle_route, message):
    playground.route("**/generate", handle_route)
    playground.get_by_role("button", name="New seed").click()
    expect(playground.get_by_role("status")).to_contain_text(message)
    expect(playground.locator("figure")).to_have_count(0)


@pytest.mark.slow
def test_page_downloads_different_images_under_different_names(playground):
    downloads = [download_first_image(playground)]
    playground.get_by_label("Caption", exact=True).fill("A green patch!")
    downloads.append(download_first_image(playground))
    get_slider(playground, "Truncation").fill("0.5")
    downloads.append(download_first_image(playground))
    playground.get_by_label("Second caption").fill("blue")
    get_slider(playground, "Interpolation").fill("1")
    downloads.append(download_first_image(playground))
    assert len({download.suggested_filename for download in downloads}) == len(downloads)
    assert re.fullmatch(r"a-green-patch_seed0_0_16px_[0-9a-f]{8}\.png", downloads[1].suggested_filename)
    assert Image.open(downloads[1].path()).size == (16, 16)


@pytest.mark.slow
def test_page_labels_its_sliders_and_explains_truncation(playground):
    expect(playground.get_by_role("slider").first).to_have_accessible_name("Interpolation")
    expect(playground.get_by_role("slider").last).to_have_accessible_name("Truncation")
    expect(playground.get_by_role("slider").last).to_have_accessible_description(re.compile("Scales the noise"))
    expect(playground.get_by_text("Scales the noise")).to_be_visible()


@pytest.mark.slow
def test_page_names_its_model(playground, trained_run):
    model_name = f"{trained_run.parent.name}/{trained_run.name}"
    expect(playground.get_by_role("heading")).to_have_text(model_name)
    expect(playground).to_have_title(f"{model_name} - hdgan playground")


@pytest.mark.slow
def test_page_has_no_horizontal_overflow_at_phone_width(playground):
    playground.set_viewport_size({"width": 320, "height": 700})
    assert playground.evaluate("document.documentElement.scrollWidth") == 320
