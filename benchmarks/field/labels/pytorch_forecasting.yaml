library: PyTorch Forecasting
remedies:
  cache_samples: Keeps each window after its first use.
  workers: Loads the training batches in one persistent worker.
waste: [cache_samples]
findings:
  - kind: input_bound
    matches: cache
    remedy: cache_samples
    why: The windows are the same in every epoch, and making them takes about a third of a step.
