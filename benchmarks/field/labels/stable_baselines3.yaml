library: stable-baselines3
remedies:
  in_process: Steps the environments in the learner's process.
  evaluate_less: Evaluates once for each update, and not four times.
  more_envs: Steps 16 environments in place of 4, with a quarter of the steps in each.
waste: [in_process, evaluate_less]
findings:
  - kind: rollout_bound
    matches: 'called with batch [12]\.'
    label: "false"
    why: Rollouts call the policy with batch 4; two thirds of the time that it gives them is EvalCallback's evaluation.
