# Adapts a trained model to your own documents, with no labels:
#   ultravbert train adapt pdfs=FOLDER
name: adapt
model: athrael-soju/UltraVBERT
steps: 300
tokens_per_step: 1000

# With the tower and the connector frozen, each page is encoded once.
adapters: {method: lora, parts: [text], rank: 16, alpha: 32, dropout: 0}
rates: {adapters: 1.0e-4, connector: 0, embeddings: 0}
pages: {edge: null, decay_edge: null}
masking: {rate: 0.3}
held_out_rows: 16
run: {evaluate_every: 100, save_every: 20}
