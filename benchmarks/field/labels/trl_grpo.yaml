library: trl
remedies:
  fp32: Turns off bf16 autocast, which GRPOConfig turns on.
  keep_activations: Turns off activation checkpointing, which GRPOConfig turns on.
waste: [fp32, keep_activations]
findings:
  - kind: memory_leak
    label: "false"
    why: The growth dies away, from about 9 MB a step in the first 20 steps to about 1 MB a step between steps 80 and 120.
  - kind: precision
    remedy: fp32
    why: The processor emulates bf16.
  - kind: recompute
    remedy: keep_activations
    why: The activations take a small part of the spare memory.
