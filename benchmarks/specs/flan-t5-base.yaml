# Flan-T5: the heads, the hidden units and the vocabulary over model.
mesh: {model: 4}
inputs:
  "*": replicated
variables:
  # Columns first, then rows: each pair costs one all-reduce.
  "*/[qkv]/kernel": [null, model]
  "*/o/kernel": [model, null]
  "*/wi*/kernel": [null, model]
  "*/wo/kernel": [model, null]
  shared/shared/embeddings: [model, null]
  "*/lm_head/kernel": [null, model]
