# DistilGPT-2: the batch over data; the heads, the hidden units and the vocabulary over model.
mesh: {data: 1, model: 4}
inputs:
  input_ids: [data, null]
  attention_mask: [data, null]
variables:
  # One matrix holds Q, K and V side by side. Each third is split alike, so that a device has whole heads.
  "*/c_attn/weight": [null, {axes: model, groups: 3}]
  "*/c_fc/weight": [null, model]
  "*/c_proj/weight": [model, null]
  "*/wte/embeddings": [model, null]
outputs:
  logits: [data, null, model]
  past_key_values: [null, null, data, model, null, null]
