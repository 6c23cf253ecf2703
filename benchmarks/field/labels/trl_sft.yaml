library: TRL
remedies:
  group_by_length: Batches texts of like length, so that little is padding.
  keep_activations: Turns off the activation checkpointing that TRL turns on by default.
waste: [group_by_length, keep_activations]
findings:
  - kind: memory_leak
    label: "false"
    why: The growth levels off, to under 2 MB a step after step 120 of a longer run, so the limit is not near.
