"""What the config must know of the built-in encoders, without importing a model library."""

from typing import NamedTuple

from data_assets.builders.config.section import Count, Section


class NoOptions(Section):
    pass


class TextOptions(Section):
    max_length: Count | None = None
    mask: bool = True
    layer: int | None = None
    tokenizer: str | None = None


class BuiltIn(NamedTuple):
    version: int
    """Stands for the source in recipes. Raise it when results change, and only then."""
    library: str | None
    """What loads its model."""
    kinds: tuple[str, ...]
    """The kinds of input that it takes. The first is the default input."""
    options: type[Section] = NoOptions


# Each is the function `build` in the module of that name in `latents/encoders`.
BUILT_IN = {
    "vae": BuiltIn(1, "diffusers", ("image",)),
    "vision": BuiltIn(1, "transformers", ("image",)),
    "text": BuiltIn(1, "transformers", ("text",), TextOptions),
}
