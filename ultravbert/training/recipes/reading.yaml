# The model card's first stage: 0.36B text tokens, from the two parents.
name: reading
parents: {text: dmis-lab/UltraBERT-150M, vision: google/siglip2-base-patch16-512}
steps: 3600
tokens_per_step: 100000

adapters: {method: dora, parts: [tower, text, head], rank: 64, alpha: 16, dropout: 0.1}
rates: {adapters: 1.0e-4, connector: 1.0e-3, embeddings: 1.0e-4}
optimizer: {betas: [0.9, 0.95], weight_decay: 0.1, clip: 1.0}
schedule: {warmup: 0.05, decay: 0}
pages: {edge: 1024, decay_edge: null}
masking: {rate: 0.5, mask: 0.8, random: 0.1}

mix:
  docmatix:
    share: 50
    sources: [{path: HuggingFaceM4/Docmatix, subsets: [images]}]
  rendered_text:
    share: 50
    sources: [{kind: passages, path: rlhn/rlhn-680K}]
