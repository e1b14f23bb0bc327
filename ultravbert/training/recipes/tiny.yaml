# Both stages in miniature, with no download. A random model learns to read four words from a tile.
scratch:
  text_config: {hidden_size: 64, intermediate_size: 128, num_hidden_layers: 2, num_attention_heads: 4,
                prediction_head_size: 64, layer_types: [sliding_attention, full_attention], sliding_window: 16}
  vision_config: {hidden_size: 32, intermediate_size: 64, num_hidden_layers: 1, num_attention_heads: 2,
                  image_size: 48, patch_size: 12, vision_use_head: false}
  pixel_shuffle_factor: 2
  initializer_range: 0.08
tokens_per_step: 160
precision: float32
held_out_rows: 64
run: {log_every: 50, evaluate_every: 200, save_every: 100}

stages:
  - name: reading
    steps: 400
    # Adapters need pretrained weights to adapt.
    adapters: {method: full}
    rates: {adapters: 3.0e-3, connector: 3.0e-3}
    schedule: {decay: 0}
    pages: {edge: 48, decay_edge: null}
    mix:
      rendered_text: {share: 1, sources: [{kind: words}]}
  - name: mixture
    steps: 60
    adapters: {method: dora, rank: 4, alpha: 8}
    rates: {adapters: 1.0e-3, connector: 3.0e-4, embeddings: 1.0e-3}
    pages: {edge: 48, decay_edge: 48}
    mix:
      text_instructions: {share: 30, sources: [{kind: copying}]}
      rendered_text: {share: 70, sources: [{kind: words}]}
