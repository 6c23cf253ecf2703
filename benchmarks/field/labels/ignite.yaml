library: PyTorch-Ignite
remedies:
  running_metrics: Takes the training metrics from the training batches, with no second pass.
waste: [running_metrics]
findings:
  - kind: validation_bound
    remedy: running_metrics
    why: Six sevenths of the evaluated batches are the second pass over the training set.
