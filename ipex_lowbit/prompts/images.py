"""Pictures as a viewer shows them."""

from PIL import Image, ImageOps


def as_rgb(image: Image.Image) -> Image.Image:
    """Turns a picture upright, and lays it on white. Converting alone would show the colours of unseen pixels."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Converting alone would make nearly every grey white.
        image = image.convert("I").point(lambda value: value / 257)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
