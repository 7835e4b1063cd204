"""The images of a request. They come as data: the server fetches no URL and opens no path."""

import base64
import io

from PIL import Image

from ...prompts import as_rgb
from .. import limits
from ..errors import ApiError

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Some of Pillow's other readers start programs.


def _opened(url: str, param: str) -> Image.Image:
    """Reads no more than the image's header."""
    head, _, data = url.partition(",")
    if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
        message = f"'{param}' must be a data URL, such as data:image/png;base64,... No other URL or path is fetched."
        raise ApiError(message, param, code="invalid_image_url")
    try:
        image = Image.open(io.BytesIO(base64.b64decode(data)), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise _too_large(param) from None
    except Exception:  # Pillow's readers raise errors of many kinds.
        raise ApiError(f"'{param}' is no {', '.join(_FORMATS)} image in base64.", param, code="invalid_image") from None
    if max(image.size) > limits.IMAGE_ASPECT_RATIO * min(image.size):
        raise ApiError(f"The sides of the image '{param}' differ more than {limits.IMAGE_ASPECT_RATIO} times.", param)
    return image


def _too_large(param: str) -> ApiError:
    message = f"The images have more than the limit of {limits.IMAGE_PIXELS:,} pixels in all."
    return ApiError(message, param, code="image_too_large")


def read_images(urls: dict[str, str]) -> dict[str, Image.Image]:
    """Takes and returns them by the names of their fields."""
    if len(urls) > limits.IMAGES:
        raise ApiError(f"'messages' holds {len(urls)} images, and the limit is {limits.IMAGES}.", "messages")
    images = {param: _opened(url, param) for param, url in urls.items()}
    if sum(image.width * image.height for image in images.values()) > limits.IMAGE_PIXELS:
        raise _too_large("messages")
    for param, image in images.items():
        try:
            images[param] = as_rgb(image)
        except Exception as error:
            raise ApiError(f"The image '{param}' is damaged: {error}", param, code="invalid_image") from None
    return images
