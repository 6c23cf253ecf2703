library: pettingzoo
findings:
  - kind: stall
    matches: gradient/forward
    label: "false"
    why: No forward pass stalls; that time is the episode that is played between two rounds of learning.
