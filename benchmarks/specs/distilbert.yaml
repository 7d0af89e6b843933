# DistilBERT: the batch over data; the heads, the hidden units and the vocabulary over model.
mesh: {data: 1, model: 4}
inputs:
  input_ids: [data, null]
  attention_mask: [data, null]
variables:
  # Columns first, then rows: each pair costs one all-reduce.
  "*/[qkv]_lin/kernel": [null, model]
  "*/out_lin/kernel": [model, null]
  "*/lin1/kernel": [null, model]
  "*/lin2/kernel": [model, null]
  # The table also projects to the logits, so these come out split.
  "*/word_embeddings/weight": [model, null]
outputs:
  logits: [data, null, model]
