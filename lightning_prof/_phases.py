"""The fixed names of the phase tree."""

TOP_LEVEL = (
    "rollout",
    "gradient",
    "inference",
    "validation",
    "test",
    "predict",
    "checkpoint",
    "logging",
    "hooks",
    "rank_wait",
    "warmup",
    "other",
)

# The phase that holds the batches of each Trainer stage.
STAGE_PHASE = {"fit": "gradient", "validate": "validation", "test": "test", "predict": "predict"}

EVALUATION = ("validation", "test", "predict")

# A rollout phase with one of these words in its path holds an expert's calls, and not the policy's.
ORACLE_PATTERN = r"oracle|expert|teacher"

GENERATE = "rollout/generate"
REWARD = "rollout/reward"
ACTOR_WAIT = "rollout/wait"

# The profiler's own occasional work, such as exporting a trace. It is never part of a step.
OWN_WORK = "hooks/lightning_prof"

# Lines have this phase, or one below it, if they ran before the first phase began.
STARTUP = "startup"

# The hooks that are children of `transfer`, not of `hooks`.
TRANSFER_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")

RANK_WAIT = "rank_wait"

# The replay of a CUDA graph that holds a backward pass, and so most of a step.
GRAPH_REPLAY = "gradient/cuda_graph"

# Where a rank shows that it waits for a slower one.
WAITING_FOR_RANKS = ("gradient/backward", RANK_WAIT)

_BESIDE_THE_PASSES = ("data", "transfer", "optimizer", "zero_grad", "clip", "scaler", "scheduler")


def outside_steps(stage: str) -> set[str]:
    """The top-level phases whose time is not step time."""
    return {"rollout", "inference", "validation", "checkpoint"} - {STAGE_PHASE[stage]}


def top_of(path: str) -> str:
    return path.partition("/")[0]


def is_within(path: str, ancestor: str) -> bool:
    return f"{path}/".startswith(f"{ancestor}/")


def is_in_a_pass(path: str, stage: str) -> bool:
    """Whether it is a part of the stage's steps in which the model computes: forward, backward, or a user's mark."""
    step, _, rest = path.partition("/")
    return step == STAGE_PHASE[stage] and rest != "" and top_of(rest) not in _BESIDE_THE_PASSES


def is_collection(path: str) -> bool:
    """Whether the thread itself collects in this phase. Such time divides a run into rounds."""
    return top_of(path) == "rollout" and path != ACTOR_WAIT


def is_steady(path: str) -> bool:
    return top_of(path) not in ("warmup", STARTUP)


def parent_of(path: str) -> str:
    """The parent's path; empty for a top-level phase."""
    return path.rpartition("/")[0]


def leaf_of(path: str) -> str:
    return path.rpartition("/")[2]
