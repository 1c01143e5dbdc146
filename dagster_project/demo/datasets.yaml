# The demo's project. "data-assets demo" writes what lies under data/.
store: ./store
launcher:
  nproc_per_node: 2
datasets:
  photos:
    shards: data/photos
    meta: [caption, photo]
    latents:
      image: {encoder: vae, model: ./data/vae, input: image, size: 64, dtype: bfloat16}
      features: {encoder: vision, model: facebook/dinov2-small, input: image, size: 112}
      prompt:
        encoder: text
        model: google-t5/t5-small
        input: meta.caption
        options: {max_length: 32}
    # The samples are tiles, and those of one photo must stay in one split.
    splits: {val: 0.2, by: meta.photo}
  corpus:
    shards: data/prose
    tokens: {tokenizer: openai-community/gpt2, input: text}
    splits: {val: 0.1}
