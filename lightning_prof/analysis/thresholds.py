"""Every number that decides whether something is a finding, or which advice it gets, with its reason."""

# Any cost

# Of steady time. A smaller gain is hard to tell from the noise between two runs.
LEAST_SHARE = 0.10
# Nobody changes a script to gain less, and in a shorter run one hiccup would be a large share.
LEAST_SECONDS = 0.5
# Below this it is Lightning's own overhead, beside a tiny model.
LEAST_SECONDS_PER_CALL = 0.001
# A trace holds only a few steps, but a cost that is shorter than this is a few slow launches.
LEAST_SECONDS_IN_A_TRACE = 0.001

# A cost is judged as if it were less by its uncertainty, but by no more than this share of it.
MOST_DOUBT = 0.3
# Of the run. With less steady time than this, a cost's share of that is worth saying too.
MOSTLY_STEADY = 0.8

# Work that the user has asked for

# Validation or checkpoints with nothing wasteful in them are a finding from this share of steady time on.
LARGE_SHARE = 1 / 3
# A checkpoint is filled by what makes this share of its bytes.
MOST_OF_A_CHECKPOINT = 0.5
# A validation batch is tiny where the training's is this many times as large. It needs no memory for gradients.
TINY_VALIDATION_BATCH = 8

# Lines

# A line that explains less of a cost is one of many, and to name it would mislead.
LEAST_SHARE_OF_A_COST = 0.15
# A tiny model's step can be made mostly of one brief line. Such a line needs this time per step and, unless it is a
# loop over elements, this share.
BRIEF_LINE_SECONDS = 0.0005
BRIEF_LINE_SHARE = 1 / 3
# Once these are mended the run is another, and should be profiled again.
MOST_HOT_LINES = 3

# A loop is part of the model once layers take this share of it.
LAYERS_SHARE_OF_THE_MODEL = 0.1
# Tensor operations are only Python's overhead where the thread needs the GIL in this share of at least so many probes.
SHARE_NEEDING_THE_GIL = 0.7
LEAST_PROBES = 6
# A line whose time is spread over its calls more than this is a formula, and no one slow call.
SHARE_OF_ONE_CALL = 0.7

# Start-up. It is paid once, so it must be long in itself.

# For a part that is the user's own, such as `prepare_data`.
LEAST_STARTUP_SECONDS = 1.0
LEAST_STARTUP_SHARE = 0.10
# For the rest, which holds unavoidable work such as starting a GPU.
LEAST_OTHER_STARTUP_SECONDS = 3.0
LEAST_OTHER_STARTUP_SHARE = 0.25

# Pauses

# A step has stalled when it passes the median by this long, by the median itself, and by so many times the gap between
# the lower quartile and the median. Less than any of these is ordinary jitter.
LEAST_STALL_SECONDS = 0.05
LEAST_STALL_IN_QUARTILE_GAPS = 8
# If more of the steps than this stall, it is the phase that is slow.
MOST_STALLED_SHARE = 0.25
# With fewer steps than this, that share says nothing.
LEAST_STEPS_FOR_A_SHARE = 9
# The share of the stalls that must keep to a period. The rest may be the machine's.
LEAST_SHARE_IN_A_PERIOD = 0.8
# A rank that has less of a stall's time than this only happened to stall too.
LEAST_SHARE_OF_A_STALL = 0.25
# Most processes make one full garbage collection soon after their imports, which takes up to this long.
FIRST_COLLECTION_SECONDS = 1.0
# After this, a checkpoint or a first step counts as a hang too.
LONGEST_EXPECTED_PAUSE_SECONDS = 300.0

# Trends, in time and in memory

# A run is cut into this many stretches. With fewer, one jump could not be told from a steady rise.
TREND_STRETCHES = 6
# The median slope between stretches, as a share of their mean slope. It is less where one jump makes most of the rise.
LEAST_MEDIAN_SLOPE = 0.4
# The last slope, as a share of the usual one. It is less where an allocator or a cache has nearly filled.
LEAST_LATE_SLOPE = 0.4
# A stretch is level where its own slope is below this share of the usual one.
LEVEL_SLOPE = 0.2

# Slowdowns

# Each stretch needs a few steps, or one slow step would set its level.
LEAST_STEPS_PER_STRETCH = 5
# Of an early step's time. A machine that warms up or gets busier can add less by itself.
LEAST_SLOWDOWN = 0.3
# A phase with a smaller share of the step is too noisy to show how fast the machine is.
LEAST_SHARE_OF_A_YARDSTICK = 0.05
# Other processes can take CPUs from busy workers, and spare a training thread that mostly waits.
DRIFT_OF_WORKERS = 2.0
# Forward and backward grow together when batches do. The one may then add this many times what the other adds.
MOST_RATIO_OF_PASSES = 5
# The same for one long step, where a single reading of each is noisier.
MOST_RATIO_OF_PASSES_IN_A_STEP = 6
# Of an early step's time. Passes that have grown by this much also explain a growth of memory.
MUCH_MORE_WORK = 0.5
# No program means to give one layer so many.
MANY_HOOKS = 16

# CPUs

# Any shared machine keeps a thread queueing now and then, so other processes are blamed only past both of these.
LEAST_QUEUED_SECONDS = 1.0
LEAST_QUEUED_SHARE = 0.3
# A process that gets this share of its CPUs has no other process to blame.
NEARLY_ALL_CPU_TIME = 0.85

# Loaders

# About what it costs to pass a batch between processes, so workers gain nothing on a quicker batch.
BATCH_HANDOVER_SECONDS = 0.002
# A sample that takes less than this is mostly the cost of fetching it alone and of stacking it.
BRIEF_SAMPLE_SECONDS = 0.00005
# The same, where the costliest line does nothing but index or stack.
BRIEF_INDEXING_SECONDS = 0.00015
# To find a sample in an HDF5 or Zarr file and to copy it takes less than this.
LONG_CHUNK_READ_SECONDS = 0.0005
# With fewer samples in a batch, fetching them at once saves little.
LEAST_BATCH_TO_SLICE = 16
# Of steady time. Two CPUs are often one core's two threads, so a busy worker slows the training by nearly as much as
# a briefer wait than this had cost.
LEAST_WAIT_FOR_ONE_FREE_CPU = 0.4
# Cached samples are still collated and augmented, so a cache saves only this share of the later epochs' wait.
GAIN_OF_A_CACHE = 0.7
# Workers that wait need no CPU, but each has its own copy of the dataset.
MOST_WAITING_WORKERS = 16
# With less of the wait than this in starting workers, keeping them is not the first thing to try.
LEAST_SHARE_IN_RESTARTS = 1 / 3
# Workers start in less than this, so a longer wait in each pass has another cause.
LONGEST_RESTART_SECONDS = 10.0

# Optimizers

# Of the time in forward and backward. Fusing saves only a part of the update, so a briefer one has little to give.
LEAST_UPDATE_SHARE = 0.5
# A fused update still reads and writes each weight and its state once, so it saves at most this share.
GAIN_OF_FUSING = 0.8
# With less of the updated weights in embeddings, sparse gradients would leave most of the update as it is.
LEAST_EMBEDDING_SHARE = 0.75

# Operators

# A tensor, or a backward pass, is out of proportion at this many times the size of what it is for.
OUT_OF_PROPORTION = 8
# With fewer slices or writes than this, a line is no loop over the rows of a tensor.
MANY_CALLS_OF_A_LINE = 4
# Over fewer positions than this, the scores are no larger than the queries, and fusing gains nothing.
LEAST_LENGTH_OF_ATTENTION = 64
# Of a loss's labels. With fewer ignored, to pick out the others costs about what it saves.
MOSTLY_IGNORED = 0.5
# No operator takes longer than this for each element, with page faults and random numbers.
MOST_SECONDS_PER_ELEMENT = 20e-9
# Fused attention still computes the softmax, though in the cache, and so is sure to save only this share of it.
GAIN_OF_FUSED_ATTENTION = 0.5

# Precision

# Of the device's time in forward and backward, where no record says how much of it is in products.
USUAL_SHARE_OF_PRODUCTS = 0.5
# What large products reach of a GPU's peak, which turns known FLOPs into their time.
USUAL_SHARE_OF_THE_PEAK = 0.7
# A model with fewer weights has only narrow products, which no faster type speeds up.
LEAST_WEIGHTS_FOR_PRECISION = 100_000
# A type is faster where its peak is this many times that of the type in use.
FASTER_TYPE = 1.5
# An emulated type takes at least twice as long as fp32.
GAIN_OF_A_NATIVE_TYPE = 0.5
# float64 has twice the bytes, and half the lanes of a CPU. On most GPUs it is far slower still.
GAIN_OF_SINGLE_PRECISION = 0.5

# Padding

# Of the positions. Padding to the batch's longest sample costs nothing, and so is advised from a smaller share on.
LEAST_FIXED_PADDING = 0.2
# Grouping by length changes which samples meet in a batch. Lengths always differ, and less than this is ordinary.
LEAST_UNEVEN_PADDING = 0.4
# Of the imbalance between ranks. The spread of the batches' sizes must explain this much to be named as its cause.
LEAST_SHARE_FROM_LENGTHS = 0.5

# Compilation

# Of the time in the code that was given to torch.compile. With less outside its graphs, the breaks are harmless.
MUCH_UNCOMPILED = 1 / 3
# Compiled code still does the products, and seldom saves more than this share.
GAIN_OF_COMPILING = 0.5

# Batches

# Of the steady time. A device that is limited by launches for this long is starved by its batch.
MOSTLY_LAUNCHING = 0.3
# Of the device's memory. With more in use, a batch that is several times as large may not fit.
MOST_MEMORY_OF_A_SMALL_BATCH = 0.3
# Activations clearly fit where an upper bound on them takes no more than this share of the spare memory.
CLEARLY_FITS = 0.5

# Rollouts

# A policy call on fewer environments than this costs about the same as a call on one.
SMALL_POLICY_BATCH = 8
# The batch that advice proposes in its place.
GOOD_POLICY_BATCH = 16
# With fewer policy calls in a round, collecting and training alternate, and a round is no iteration.
LEAST_CALLS_PER_ROUND = 16
# About what it costs to pass one environment's step between processes.
ENV_STEP_HANDOVER_SECONDS = 0.0002
# A step of environments in other processes that waits longer than this, and than they compute, is held up there.
BRIEF_WAIT_SECONDS = 0.001
# Of the tokens that generation computes. Lengths always differ, and below this no way of batching gains enough.
LONG_TAIL_SHARE = 0.5
# A new token for fewer sequences than this costs about the same as one for a single sequence.
SMALL_GENERATION_BATCH = 4

# Ranks

# Of the other ranks' clock. Most busy GPUs meet their power limit, so only a clock below this explains a straggler.
THROTTLED_CLOCK = 0.9
# Of a straggler's extra time. A line that adds less on that rank differs only as samples do.
LEAST_SHARE_OF_THE_EXTRA = 0.25

# Memory

# Of capacity. Fragmentation, or one long batch, can take this much.
LEAST_HEADROOM = 0.10
# Allocators and libraries take this much in the course of any run.
LEAST_GROWTH_BYTES = 8e6
# An owner that explains less of the growth is not named.
LEAST_SHARE_OF_A_LEAK = 0.1
# Growth of which the C allocator's free memory makes this much is the allocator's, and no object's.
SHARE_KEPT_BY_THE_ALLOCATOR = 0.75
# A smaller leak may be a library's cache. It counts only if it would reach the limit within `NEAR_LIMIT_STEPS`.
LEAST_LEAK_BYTES = 64e6
NEAR_LIMIT_STEPS = 100_000
# Host memory that would be gone in this time may be gone before the report is saved again.
ABOUT_TO_RUN_OUT_S = 5.0
# Of the limit. What holds less, be it a leak, a neighbour or gaps, is not why memory ran out: the run was too tight.
LEAST_SHARE_OF_A_SHORTAGE = 0.10
# Of the machine's memory. A job that holds less has no part in its being full.
LEAST_SHARE_OF_A_FULL_MACHINE = 0.25
# Times the usual batch's elements: so large that nothing else needs to be wrong, and large enough to tip a tight run.
FAR_LARGER_BATCH = 2.0
LARGER_BATCH = 1.25

# Memory snapshots

# Of the reserved memory. A full GPU always has some scraps free, and to gain less than this would not save the run.
LEAST_FRAGMENTED_SHARE = 0.05
# Of all that the allocator could get. No ordinary tensor of a step is this large.
HUGE_REQUEST_SHARE = 0.5
# The allocator and the driver round a new segment up. With this much more free than was asked for, a cap refused it.
MOST_ROUNDING_OF_A_SEGMENT = 128 * 2**20
# cuBLAS, NCCL and kernels that load late take less than this from the GPU in the course of a run.
LEAST_TAKEN_BY_OTHERS = 1e9
# Any GPU that is trained on has more than this for PyTorch.
SMALLEST_GPU_BYTES = 2e9
# Of the part of the history in which a line grew. One that has not allocated for longer has stopped growing.
LONGEST_PAUSE_OF_A_LEAK = 0.25
# Of a line's growth. If the total rose by less, the line only took over memory from elsewhere.
LEAST_NET_SHARE_OF_A_LEAK = 0.5
