"""The keys of `datasets.yaml`, as docs/configuration.md describes them."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    ValidationInfo,
    field_validator,
    model_validator,
)

from data_assets.builders.config.encoders import BUILT_IN
from data_assets.builders.config.launcher import LauncherConfig
from data_assets.builders.config.section import BadKey, Count, Section, Strings
from data_assets.builders.config.sensor import SensorConfig
from data_assets.errors import choices
from data_assets.shards.inputs import META, kind_of

TOKENS = "tokenized_chunks"
"""The name of the tokens asset, where assets are listed by name."""

# Batches use these keys beside the assets' names.
_RESERVED = {"id", "meta", "valid", "present", "source", "input", "views", "dropped", TOKENS}


def asset_path(asset: str) -> str:
    """An asset's key below its dataset."""
    return asset if asset == TOKENS else f"latents/{asset}"


def _input(name: str) -> str:
    return name if name.startswith(META) else name.lower().removeprefix(".")


Input = Annotated[str, AfterValidator(_input)]
Share = Annotated[float, Field(ge=0, le=1)]
Size = Annotated[
    tuple[Count, Count], BeforeValidator(lambda n: (n, n) if isinstance(n, int) else n)
]
FloatType = Literal["float32", "float16", "bfloat16"]


class LatentConfig(Section):
    encoder: str
    model: str | None = None
    subfolder: str | None = None
    revision: str | None = None
    options: dict[str, JsonValue] = Field({}, validate_default=True)
    input: Strings = Field([], validate_default=True)
    required: bool = True
    size: Size | None = None
    buckets: Annotated[list[Size], Field(min_length=1)] | None = None
    fit: Literal["cover", "stretch"] = "cover"
    dtype: FloatType | None = None
    precision: FloatType = "float32"
    batch_size: Count = 32

    @field_validator("encoder")
    @classmethod
    def _known_encoder(cls, name: str) -> str:
        if name not in BUILT_IN and not re.fullmatch(r"\w+(\.\w+)*:\w+", name):
            raise ValueError(
                f'"{name}" is neither built in nor "module:factory". {choices(name, BUILT_IN)}'
            )
        return name

    @field_validator("options")
    @classmethod
    def _known_options(cls, options: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        built_in = BUILT_IN.get(info.data.get("encoder", ""))
        if built_in is None:
            return options
        # Defaults are left out, so that an option added in a later release changes no recipe.
        return built_in.options.model_validate(options).model_dump(exclude_defaults=True)

    @field_validator("input")
    @classmethod
    def _suitable_input(cls, names: list[str], info: ValidationInfo) -> list[str]:
        names = [_input(name) for name in names]
        built_in = BUILT_IN.get(encoder := info.data.get("encoder", ""))
        if built_in is None:
            if encoder and not names:
                raise ValueError("a custom encoder needs one, such as image or meta.caption.")
            return names
        first, *others = names or built_in.kinds[:1]
        kind = "text" if first.startswith(META) else kind_of(first)
        if others or kind not in built_in.kinds:
            raise ValueError(
                f'"{encoder}" takes one input, of kind {" or ".join(built_in.kinds)}. '
                "For a metadata field, write meta.FIELD."
            )
        return [first]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.size and self.buckets:
            raise BadKey("buckets", 'give either "size" or "buckets".')
        if self.model is None:
            if self.encoder in BUILT_IN and BUILT_IN[self.encoder].library:
                raise BadKey("model", f'"{self.encoder}" needs a hub name or a folder here.')
            if self.subfolder or self.revision:
                raise BadKey("model", 'is needed with "subfolder" or "revision".')
        return self

    @classmethod
    def hint(cls, key: str, given: Mapping[str, Any]) -> str | None:
        built_in = BUILT_IN.get(str(given.get("encoder")))
        if built_in and key in built_in.options.model_fields:
            return f'It is an option of the encoder: write "options: {{{key}: ...}}".'
        return None


class TokensConfig(Section):
    tokenizer: str
    subfolder: str | None = None
    revision: str | None = None
    input: Input = "text"
    eos: str | None = None


class SplitsConfig(Section):
    val: Share = 0.0
    test: Share = 0.0
    by: str = "content"
    from_: str | None = Field(None, alias="from")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.by not in ("content", "key") and not self.by.startswith(META):
            raise BadKey("by", "must be content, key or meta.FIELD.")
        if self.val + self.test > 1:
            raise BadKey("val", '"val" and "test" are shares of the samples: together, at most 1.')
        if self.from_ and not self.from_.startswith(META):
            raise BadKey("from", "must be meta.FIELD.")
        if self.from_ and (self.val or self.test or self.by != "content"):
            raise BadKey("from", 'takes the splits as they are: remove "val", "test" and "by".')
        return self


class DatasetConfig(Section):
    shards: Strings = Field(min_length=1)
    allow_unterminated: bool = False
    meta: Strings = Field([])
    latents: dict[str, LatentConfig] = Field({})
    tokens: TokensConfig | None = None
    splits: SplitsConfig = SplitsConfig.model_validate({})
    max_rejected: Share = 0.1
    partitions: Annotated[Count, Field(le=1000)] = 16

    @field_validator("latents")
    @classmethod
    def _usable_names(cls, latents: dict[str, LatentConfig]) -> dict[str, LatentConfig]:
        _check_names(latents)
        if taken := sorted(_RESERVED & latents.keys()):
            raise BadKey(taken[0], "this name has another use in batches. Choose another.")
        return latents

    @property
    def inputs(self) -> dict[str, list[str]]:
        """What each asset reads."""
        tokens = {TOKENS: [self.tokens.input]} if self.tokens else {}
        return tokens | {name: self.latents[name].input for name in sorted(self.latents)}

    @property
    def all_inputs(self) -> list[str]:
        return [name for names in self.inputs.values() for name in names]


class Config(Section):
    store: str = Field("store", min_length=1)
    launcher: LauncherConfig = LauncherConfig()
    schedule: str | None = None
    sensor: SensorConfig = SensorConfig()
    datasets: dict[str, DatasetConfig] = Field(min_length=1)

    @field_validator("datasets")
    @classmethod
    def _usable_names(cls, datasets: dict[str, DatasetConfig]) -> dict[str, DatasetConfig]:
        _check_names(datasets)
        return datasets


def _check_names(names: Iterable[str]) -> None:
    """Names become folders and Dagster ops, which tell neither "-" from "_" nor case apart."""
    seen: dict[str, str] = {}
    for name in names:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]*", name):
            raise BadKey(name, 'a name takes letters from A to Z, digits, "_" and "-".')
        if (twin := seen.setdefault(name.lower().replace("-", "_"), name)) != name:
            raise BadKey(name, f'this name is too like "{twin}". Choose another.')
