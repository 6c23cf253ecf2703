library: torchrl
remedies:
  more_envs: Steps a batch of 8 pendulums, for the same number of frames.
waste: [more_envs]
findings:
  - kind: stall
    matches: gradient/forward
    label: "false"
    why: No forward pass stalls; that time is the collector's rollout between two rounds of learning.
