library: TRL
remedies:
  precompute_reference: Scores each pair with the reference model once, before training; that time is counted.
  keep_activations: Turns off the activation checkpointing that TRL turns on by default.
waste: [precompute_reference, keep_activations]
