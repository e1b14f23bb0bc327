# The model card's second stage: 8.9B text tokens, from where `ultravbert train reading` ends.
name: mixture
model: runs/reading
steps: 34206
tokens_per_step: 260000
save_dtype: bfloat16

adapters: {method: dora, parts: [tower, text, head], rank: 64, alpha: 16, dropout: 0.1}
rates: {adapters: 1.0e-4, connector: 1.0e-3, embeddings: 1.0e-4}
optimizer: {betas: [0.9, 0.95], weight_decay: 0.1, clip: 1.0}
schedule: {warmup: 0.05, decay: 0.2}
pages: {edge: 1024, decay_edge: 3072}
masking: {rate: 0.5, mask: 0.8, random: 0.1}

mix:
  text_instructions:
    share: 48.18
    sources:
      - path: HuggingFaceM4/FineVision
        subsets: [
          text_code_feedback, text_codefeedback_filtered_instruction, text_infinitymath, text_mathinstruct,
          text_mathqa, text_mathstepdpo10k, text_numinamath_cot, text_openhermes_2_5, text_OpenMathInstruct-2,
          text_openorca, text_orcamath, text_pythoncode25k, text_pythoncodealpaca, text_ruozhiba, text_theoremqa,
          text_wizardlm_evol]
  ocr_and_documents:
    share: 16.21
    sources:
      - {path: HuggingFaceM4/Docmatix, subsets: [images]}
      - path: HuggingFaceM4/FineVision
        subsets: [
          olmOCR-mix-0225-documents, CoSyn_400k_document, CoSyn_400k_diagram, SynthFormulaNet, latexformulas,
          k12_printing, tal_ocr_eng, ocrvqa, DoclingMatix]
  screenshot_to_code:
    share: 16.71
    sources:
      - {path: HuggingFaceM4/FineVision, subsets: [SynthCodeNet, datik, datikz, websight]}
  rendered_text:
    share: 5.00
    sources:
      - {kind: passages, path: rlhn/rlhn-680K}
  charts:
    share: 5.00
    sources:
      - path: HuggingFaceM4/FineVision
        subsets: [CoSyn_400k_chart, Unichart, SynthChartNet, figureqa, mapqa, chart2text, mmc_instruct, plotqa]
  captioning:
    share: 3.13
    sources:
      - {path: HuggingFaceM4/FineVision, subsets: [densefusion_1m, localized_narratives]}
  tables:
    share: 3.00
    sources:
      - path: HuggingFaceM4/FineVision
        subsets: [CoSyn_400k_table, vqaonbd, robut_wikisql, robut_wtq, finqa, robut_sqa]
  reasoning_and_math:
    share: 1.61
    sources:
      - path: HuggingFaceM4/FineVision
        subsets: [
          CoSyn_400k_math, mavis_math_metagen, geomverse, "geo170k(qa)", "geo170k(align)", CoSyn_400k_circuit,
          CoSyn_400k_chemical]
  real_world_vqa:
    share: 1.16
    sources:
      - {path: HuggingFaceM4/FineVision, subsets: [CoSyn_400k_graphic, mmevol]}
      - {path: HuggingFaceM4/the_cauldron, subsets: [tallyqa]}
