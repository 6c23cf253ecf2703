"""TorchRL's PPOTrainer and its collector on the native PendulumEnv.

It steps one pendulum at a time, though the environment is made of tensor operations and steps a batch at the same cost.
"""

import torch
import truth
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import BatchSizeTransform, CatTensors, PendulumEnv, StepCounter, TransformedEnv, UnsqueezeTransform
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.trainers.algorithms import PPOTrainer

torch.manual_seed(0)
env = TransformedEnv(PendulumEnv(seed=0))
if truth.remedy("more_envs"):
    env.append_transform(BatchSizeTransform(batch_size=[8]))
env.append_transform(UnsqueezeTransform(dim=-1, in_keys=["th", "thdot"], out_keys=["angle", "speed"]))
env.append_transform(CatTensors(in_keys=["angle", "speed"], out_key="observation"))
env.append_transform(StepCounter(max_steps=200))

network = torch.nn.Sequential(MLP(in_features=2, out_features=2, num_cells=[64, 64]), NormalParamExtractor())
actor = ProbabilisticActor(
    TensorDictModule(network, in_keys=["observation"], out_keys=["loc", "scale"]),
    in_keys=["loc", "scale"],
    distribution_class=TanhNormal,
    distribution_kwargs={"low": -2.0, "high": 2.0},
    return_log_prob=True,
)
critic = ValueOperator(MLP(in_features=2, out_features=1, num_cells=[64, 64]), in_keys=["observation"])
trainer = PPOTrainer.from_env(env, actor=actor, critic=critic, total_frames=5 * 1024)

truth.time_calls(Collector, "rollout", "rollout")
truth.time_calls(PPOTrainer, "optim_steps", "gradient")
truth.count_calls(ClipPPOLoss, "forward", lambda self, batch: batch.numel())
with truth.part("other"):
    trainer.train()
truth.finish(actor, critic)
