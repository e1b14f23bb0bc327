# Teaches SmolVLM-256M, recast by `ultravbert assemble --smolvlm`, to look both ways and to fill masks.
# docs/starter.md has the commands that make its model and its pages.
name: starter
model: starter-work/parent
pdfs: starter-work/pages/train
steps: 600
# Fewer than most rows hold, so a step is one page.
tokens_per_step: 100

adapters: {method: lora, parts: [text], rank: 16, alpha: 32, dropout: 0}
extra_tokens: ["<|mask|>"]
rates: {adapters: 5.0e-4, connector: 0, embeddings: 2.0e-3}
schedule: {warmup: 0.036, decay: 0.4}
optimizer: {weight_decay: 0.01}
pages: {edge: 1536, decay_edge: null}
masking: {rate: 0.25, mask: 0.9, random: 0.05}
lanes: 1
held_out_rows: 8
save_dtype: bfloat16
run: {log_every: 25, evaluate_every: 150, save_every: 50, feature_cache: starter-work/features}
