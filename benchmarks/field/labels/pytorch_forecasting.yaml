library: PyTorch Forecasting
remedies:
  cache_samples: Keeps each window after its first use.
  workers: Loads the training batches in two persistent workers.
waste: [cache_samples]
findings:
  - kind: input_bound
    matches: Try num_workers
    remedy: workers
    why: The training waits while the same process makes its windows.
  - kind: input_bound
    matches: cache
    remedy: cache_samples
    why: The windows are the same in every epoch, and making them takes about a third of a step.
