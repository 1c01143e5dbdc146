"""The built-in encoders. Each module has a factory, `build`, like that of a custom encoder.

An encoder may also have the attributes `info` (JSON for the manifest), `empty` (a batch of one
whose encoding is stored too) and `prepare` (run on each decoded image, in the decoding threads).
"""
