"""Hooks of the commands. Those of `tune` and `estimate` are attached only in the process that they start.

The commands say what each hook does. Nothing here imports a library, since a script may first set its variables.
"""

from lightning_prof.hooks.installer import hooks_on

TRAINER_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
FABRIC_PACKAGES = ("lightning.fabric", "lightning_fabric")
_TRAINERS = [f"{package}.trainer.trainer:Trainer" for package in TRAINER_PACKAGES]
_FABRICS = [f"{package}.fabric:Fabric" for package in FABRIC_PACKAGES]
_LOCAL_LOGGERS = ("csv_logs:CSVLogger", "tensorboard:TensorBoardLogger")

# `run` and `tune`

NEW_PROCESSES = hooks_on(
    "torch.multiprocessing:start_processes",
    "torch.multiprocessing.spawn:start_processes",
    reports="the ranks that a script spawns",
    lost="spawned ranks are not profiled",
)

TRAINER_CALLS = hooks_on(
    *(f"{trainer}.{stage}" for trainer in _TRAINERS for stage in ("fit", "validate", "test", "predict")),
    reports="a Trainer's call, for the length of which it has the command's callbacks",
    lost="that call is not profiled",
)

# Reading a config

CONFIG_REFERENCES = hooks_on(
    "omegaconf:Container._resolve_interpolation_from_parse_tree",
    reports="each `${...}` that is followed, to limit them",
)

# The sandbox

RENAMES = hooks_on("os:rename", "os:replace", reports="a move across the overlay's mounts")
NEW_MEMMAP = hooks_on("numpy:memmap.__new__", reports="a large dataset, which is mapped without a copy")
WANDB_INIT = hooks_on("wandb:init", reports="a W&B run, which is disabled")

# `tune`

NEW_LOADER = hooks_on("torch.utils.data.dataloader:DataLoader.__init__", reports="a loader's settings")
NEW_TRAINER = hooks_on(*(f"{trainer}.__init__" for trainer in _TRAINERS), reports="a Trainer's settings")
NEW_OPTIMIZER = hooks_on("torch.optim:Optimizer.__init__", reports="where an optimizer is made")
FUSABLE_OPTIMIZERS = ("Adagrad", "Adam", "AdamW", "SGD")
NEW_FUSABLE_OPTIMIZER = hooks_on(*(f"torch.optim:{name}.__init__" for name in FUSABLE_OPTIMIZERS), reports="`fused`")
THREADS = hooks_on("torch:set_num_threads", reports="the number of threads")
ANOMALY_MODE = hooks_on("torch:set_anomaly_enabled", reports="anomaly detection")
TRACEMALLOC = hooks_on("tracemalloc:start", reports="tracemalloc")
ENVIRONMENT_VARIABLES = hooks_on("os:_Environ.__setitem__", reports="a debugging variable that the script sets")

_AT_A_URL = "a log or a checkpoint at a URL, which is kept away from it"
NEW_TRAINER_LOGGER = hooks_on(
    *(f"{package}.loggers.{logger}.__init__" for package in TRAINER_PACKAGES for logger in _LOCAL_LOGGERS),
    reports=_AT_A_URL,
)
NEW_FABRIC_LOGGER = hooks_on(
    *(f"{package}.loggers.{logger}.__init__" for package in FABRIC_PACKAGES for logger in _LOCAL_LOGGERS),
    reports=_AT_A_URL,
)
NEW_SUMMARY_WRITER = hooks_on("torch.utils.tensorboard.writer:SummaryWriter.__init__", reports=_AT_A_URL)
CHECKPOINT_FILES = hooks_on(
    *(f"{trainer}.save_checkpoint" for trainer in _TRAINERS),
    *(f"{package}.strategies.strategy:Strategy.remove_checkpoint" for package in TRAINER_PACKAGES),
    reports=_AT_A_URL,
)

_SEEDED = "a loader's random numbers, which are made the same with any workers"
LOADER_PASS = hooks_on("torch.utils.data.dataloader:DataLoader.__iter__", reports=_SEEDED)
LOADER_INDICES = hooks_on("torch.utils.data.dataloader:_BaseDataLoaderIter._next_index", reports=_SEEDED)
LOADER_FETCH = hooks_on(
    "torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch",
    "torch.utils.data._utils.fetch:_IterableDatasetFetcher.fetch",
    reports=_SEEDED,
)

# `estimate`

_ON_THE_CPU = "a use of the GPU, which is made on the CPU or left out"
_ONE_RANK = "the other ranks, which are stood in for"
_FIRST_STEP = "the script's first step"
NEW_TRAINER_OR_FABRIC = hooks_on(*(f"{kind}.__init__" for kind in (*_TRAINERS, *_FABRICS)), reports=_ON_THE_CPU)
FIT = hooks_on(*(f"{trainer}.fit" for trainer in _TRAINERS), reports="what the script would train")
EVALUATION = hooks_on(
    *(f"{trainer}.{stage}" for trainer in _TRAINERS for stage in ("validate", "test", "predict")),
    reports="evaluation, which is left out",
)
GPU_QUESTIONS = hooks_on(
    "torch.cuda:is_available",
    "torch.cuda:device_count",
    "torch.cuda:get_device_name",
    "torch.cuda:is_bf16_supported",
    "torch.cuda:get_device_capability",
    reports="a script's question about its GPUs",
)
GPU_CALLS = hooks_on(
    "torch.cuda:current_device",
    "torch.cuda:set_device",
    "torch.cuda:synchronize",
    "torch.cuda:reset_peak_memory_stats",
    reports=_ON_THE_CPU,
)
AUTOCAST = hooks_on("torch:autocast.__init__", reports=_ON_THE_CPU)
LOAD = hooks_on("torch:load", reports=_ON_THE_CPU)
PROCESS_GROUP = hooks_on("torch.distributed:init_process_group", reports=_ONE_RANK)
SPAWN = hooks_on("torch.multiprocessing:spawn", reports=_ONE_RANK)
SYNC_BATCH_NORM = hooks_on("torch.nn:SyncBatchNorm.convert_sync_batchnorm", reports=_ONE_RANK)
DDP = hooks_on(
    "torch.nn.parallel:DistributedDataParallel",
    "torch.nn.parallel.distributed:DistributedDataParallel",
    reports=_ONE_RANK,
)
FSDP = hooks_on("torch.distributed.fsdp:FullyShardedDataParallel", reports=_ONE_RANK)
FULLY_SHARD = hooks_on("torch.distributed.fsdp:fully_shard", reports=_ONE_RANK)
ZERO_GRAD = hooks_on("torch.optim:Optimizer.zero_grad", "torch.nn:Module.zero_grad", reports=_FIRST_STEP)
MODULE_CALL = hooks_on("torch.nn:Module.__call__", reports=_FIRST_STEP)
