library: TRL
remedies:
  group_by_length: Batches texts of like length, so that little is padding.
  keep_activations: Turns off the activation checkpointing that TRL turns on by default.
  fp32: Turns off bf16 autocast, which TRL turns on and this processor may lack.
waste: [group_by_length, keep_activations, fp32]
findings:
  - kind: memory_leak
    label: "false"
    why: It is oneDNN's cache of kernels, which levels off after about 120 steps, so the limit is not near.
  - kind: padding
    remedy: group_by_length
    why: Three fifths of the positions are padding.
  - kind: precision
    remedy: fp32
    why: The processor emulates bf16.
  - kind: recompute
    remedy: keep_activations
    why: The activations take a small part of the spare memory.
