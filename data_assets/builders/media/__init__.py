"""Turns the bytes of a sample's input into what an encoder takes."""

from data_assets.builders.media.decode import Decoded, decode

__all__ = ["Decoded", "decode"]
