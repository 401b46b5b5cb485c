"""A web page for generating images interactively, and its server. Requires the `serve` extra."""

import hashlib
import logging
import re
import threading
from ipaddress import IPv4Address, IPv6Address
from typing import Any
from urllib.parse import urlsplit

import waitress.server
from flask import Flask, Response, abort, render_template, request
from PIL import Image
from pydantic import Field

from hdgan.data.captions import MAX_CAPTION_CHARACTERS, clean_caption
from hdgan.inference.grids import to_data_url
from hdgan.inference.pipeline import TextToImagePipeline
from hdgan.runtime.errors import UserError
from hdgan.runtime.settings import Seed, Settings

MAX_REQUEST_BYTES, MAX_SAMPLES_PER_REQUEST, MAX_CONNECTIONS = 2**16, 16, 32
MAX_SLUG_CHARACTERS = 40
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


class GenerationRequest(Settings):
    caption: str
    second_caption: str = ""
    interpolation_weight: float = Field(default=0, ge=0, le=1)  # The weight of the embedding of `second_caption`.
    seed: Seed = 0
    truncation: float = 1
    n: int = Field(default=8, ge=1, le=MAX_SAMPLES_PER_REQUEST)


def create_app(
    model: TextToImagePipeline, model_name: str, allowed_hosts: tuple[str, ...] | None = LOOPBACK_HOSTS
) -> Flask:
    """Return the application. It rejects a Host header outside `allowed_hosts`, if set, to prevent DNS rebinding."""
    model.encoder.encode(["a caption"])  # Loads the encoder, and raises UserError for precomputed embeddings.
    app, model_lock = Flask(__name__), threading.Lock()
    app.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES

    @app.before_request
    def check_host() -> None:
        if allowed_hosts and urlsplit(f"//{request.host}").hostname not in allowed_hosts:
            abort(403)

    @app.get("/")
    def render_page() -> str:
        return render_template(
            "index.html",
            model_name=clean_caption(model_name),  # A path can contain surrogates, which UTF-8 cannot encode.
            scales=model.scales,
            max_caption_characters=MAX_CAPTION_CHARACTERS,
            max_samples=MAX_SAMPLES_PER_REQUEST,
        )

    @app.post("/generate")
    def generate_images() -> dict[str, Any]:
        # Accepting only JSON prevents cross-site requests: browsers require a CORS preflight for that content type.
        parameters = GenerationRequest.parse(request.get_json(), "Invalid request")
        with model_lock:
            embeddings = model.encode([parameters.caption, parameters.second_caption.strip() or parameters.caption])
            embedding = embeddings[:1].lerp(embeddings[1:], parameters.interpolation_weight)
            samples = list(model.iter_images(embedding, parameters.n, parameters.seed, parameters.truncation))
        return {
            "samples": [
                [_serialize_image(image, parameters, index) for image in side_outputs]
                for index, side_outputs in enumerate(samples)
            ]
        }

    @app.errorhandler(UserError)
    def format_error(error: UserError) -> tuple[dict[str, str], int]:
        return {"error": str(error)}, 400

    @app.after_request
    def add_security_headers(response: Response) -> Response:
        response.headers.update(SECURITY_HEADERS)
        return response

    return app


def _serialize_image(image: Image.Image, parameters: GenerationRequest, sample_index: int) -> dict[str, Any]:
    """The file name ends in a hash of the pixels, so that different images have different names."""
    slug = "-".join(re.findall(r"\w+", parameters.caption.lower()))[:MAX_SLUG_CHARACTERS].strip("-") or "image"
    pixel_hash = hashlib.sha256(image.tobytes()).hexdigest()[:8]
    file_name = f"{slug}_seed{parameters.seed}_{sample_index}_{image.width}px_{pixel_hash}.png"
    return {"url": to_data_url(image), "scale": image.width, "file_name": file_name}


def create_server(model: TextToImagePipeline, model_name: str, host: IPv4Address | IPv6Address, port: int) -> Any:
    """Return a server that is listening on `host` and `port`. Its `run()` handles requests until interrupted."""
    app = create_app(model, model_name, (*LOOPBACK_HOSTS, str(host)) if host.is_loopback else None)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    try:
        return waitress.server.create_server(
            app, host=str(host), port=port, max_request_body_size=MAX_REQUEST_BYTES, connection_limit=MAX_CONNECTIONS
        )
    except OSError as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error.strerror}. Use another --port.") from None
