library: PyTorch Geometric
remedies:
  running_accuracy: Takes the training accuracy from the training batches, with no second pass.
  cache_batches: Collates the training batches once, and shuffles only their order.
waste: [running_accuracy]
findings:
  - kind: validation_bound
    remedy: running_accuracy
    why: Four fifths of the evaluated batches are the second pass over the training set.
  - kind: input_bound
    matches: cache
    remedy: cache_batches
    why: The same graphs are collated in every epoch.
  - kind: input_bound
    matches: Replace the loop.*none is free
    label: useless
    why: The loop is in the library's collation, which the user cannot rewrite.
