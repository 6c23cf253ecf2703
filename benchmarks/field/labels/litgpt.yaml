library: LitGPT
remedies:
  larger_micro_batch: Makes each update of 16 texts from two passes of 8.
  persistent_workers: Keeps the loaders' workers from one epoch to the next.
waste: [larger_micro_batch, persistent_workers]
findings:
  - kind: input_bound
    matches: persistent_workers
    remedy: persistent_workers
    why: Four workers are started and stopped for each short epoch.
