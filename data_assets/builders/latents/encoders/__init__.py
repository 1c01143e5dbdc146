"""The built-in encoders. Each module has a factory, `build`, like that of a custom encoder.

A factory that names `kind` gets the kind of its input. An encoder may have these attributes:

- `info`: JSON for the manifest.
- `empty`: a batch of one whose encoding is stored too.
- `prepare`: run on each decoded picture, in the decoding threads, where the config sets no size.
- `lengths`: the tokens in each of a list of texts, by which they are sorted into batches.
- `network`: the module that `compile` compiles, in place of the whole encoder.
- `settings`: config keys that the model decides, such as its `sample_rate`.
- `facts`: the names of the input's facts that it takes after the batch.
"""
