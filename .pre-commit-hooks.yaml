- id: dtx-check
  name: dtx check
  description: Fail if a sharding plan breaks the limits in its spec, or is worse than its baseline.
  entry: dtx check
  language: python
  # The model, the spec and the baseline come from `args`. A change to a file of any of their kinds runs the check.
  pass_filenames: false
  files: \.(ya?ml|json|pb|pbtxt)$
