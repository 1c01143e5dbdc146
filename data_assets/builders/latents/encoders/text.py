"""The `text` encoder: hidden states, attention mask and pooled output of a transformers model."""

import torch
import transformers

from data_assets.builders.latents.encoders.pretrained import load_tower
from data_assets.builders.models import Model
from data_assets.errors import DataAssetsError

_NO_LIMIT = 1 << 16  # Tokenizers that know no length give a huge one.


class TextEncoder:
    empty = ("",)

    def __init__(
        self,
        *,
        device: torch.device,
        precision: torch.dtype,
        model: str,
        subfolder: str,
        revision: str | None,
        tokenizer: Model,
        max_length: int | None = None,
        mask: bool = True,
        layer: int | None = None,
    ) -> None:
        where = {"subfolder": subfolder, "revision": revision}
        self.tower = load_tower(model, where, device, precision, text=True)
        self.network = self.tower.body
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(
            tokenizer.name,
            subfolder=tokenizer.subfolder,
            revision=tokenizer.revision,
            trust_remote_code=False,
        )
        # From a folder with no vocabulary, transformers makes a tokenizer that knows no word.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids) + 1:
            raise DataAssetsError('it has no tokenizer beside it; set "options: {tokenizer: ...}"')
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self.max_length = max_length or self.tokenizer.model_max_length
        if self.max_length > _NO_LIMIT:
            raise DataAssetsError('its tokenizer has no length; set "options: {max_length: N}"')
        self.device, self.mask, self.layer = device, mask, layer
        # Padding that is masked and comes last changes nothing, except that SigLIP pools there.
        self.skips_padding = (
            mask
            and self.tokenizer.padding_side == "right"
            and "siglip" not in self.tower.body.config.model_type
        )

    def lengths(self, texts: list[str]) -> list[int]:
        tokens = self.tokenizer(texts, max_length=self.max_length, truncation=True)
        return list(map(len, tokens["input_ids"]))

    def __call__(self, texts: list[str]) -> dict[str, torch.Tensor]:
        tokens = self.tokenizer(
            list(texts),
            padding="max_length",
            max_length=self.max_length,
            truncation=True,
            return_attention_mask=True,
            return_tensors="pt",
        )
        length = self.max_length
        if self.skips_padding:
            length = max(1, int(tokens["attention_mask"].sum(1).max()))
        ids, mask = (tokens[k][:, :length].to(self.device) for k in ("input_ids", "attention_mask"))
        output = self.tower.body(
            input_ids=ids,
            attention_mask=mask if self.mask else None,
            output_hidden_states=self.layer is not None,
        )
        real = mask.bool().unsqueeze(-1)
        last = output.last_hidden_state
        hidden = last if self.layer is None else output.hidden_states[self.layer]
        if self.mask:
            hidden = hidden.where(real, 0)
        if (pooled := self.tower.pooled(output)) is None:
            pooled = (last.float().where(real, 0).sum(1) / real.sum(1).clamp(min=1)).to(last.dtype)
        return {
            "hidden_states": torch.nn.functional.pad(hidden, (0, 0, 0, self.max_length - length)),
            "attention_mask": tokens["attention_mask"].bool(),
            "pooled": pooled,
        }


build = TextEncoder
