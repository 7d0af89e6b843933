"""Run, validate and serve expanded models. The only package that imports TensorFlow proper."""
