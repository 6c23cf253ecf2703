library: TRL
remedies:
  precompute_reference: Scores each pair with the reference model once, before training; that time is counted.
  keep_activations: Turns off the activation checkpointing that TRL turns on by default.
  fp32: Turns off bf16 autocast, which TRL turns on and this processor may lack.
waste: [precompute_reference, keep_activations, fp32]
findings:
  - kind: precision
    remedy: fp32
    why: The processor emulates bf16.
  - kind: recompute
    remedy: keep_activations
    why: The activations take a small part of the spare memory.
