library: skorch
remedies:
  slice_batches: Takes each training batch from the arrays with one indexing operation.
waste: [slice_batches]
findings:
  - kind: input_bound
    matches: whole batches
    remedy: slice_batches
    why: Fetching and stacking single rows takes about a third of the run.
  - kind: input_bound
    matches: safe_indexing
    label: useless
    why: That one indexing of the arrays is the remedy itself.
