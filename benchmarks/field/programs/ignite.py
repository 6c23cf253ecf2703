"""A small image classifier trained by PyTorch-Ignite's engines, with the handlers of its quick start.

As in the quick start, a second pass over the training set after each epoch finds the training metrics, which the
training batches could have given.
"""

import torch
import truth
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import ModelCheckpoint
from ignite.metrics import Accuracy, Loss
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def images(count):
    return TensorDataset(torch.randn(count, 1, 28, 28), torch.randint(10, (count,)))


def metrics():
    return {"accuracy": Accuracy(), "loss": Loss(criterion)}


torch.manual_seed(0)
train_loader = DataLoader(images(3840), batch_size=64, shuffle=True)
validation_loader = DataLoader(images(640), batch_size=64)
model = nn.Sequential(
    *(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Flatten(), nn.Linear(800, 10)),
)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.RMSprop(model.parameters(), lr=0.005)

if truth.remedy("running_metrics"):
    trainer = create_supervised_trainer(model, optimizer, criterion, output_transform=lambda x, y, out, loss: (out, y))
    for name, metric in metrics().items():
        metric.attach(trainer, name)
else:
    trainer = create_supervised_trainer(model, optimizer, criterion)
train_evaluator = create_supervised_evaluator(model, metrics())
evaluator = create_supervised_evaluator(model, metrics())
checkpoint = ModelCheckpoint("checkpoints", n_saved=2, score_name="accuracy")
evaluator.add_event_handler(Events.COMPLETED, checkpoint, {"model": model})


@trainer.on(Events.EPOCH_COMPLETED)
def log_results():
    state = trainer.state if truth.remedy("running_metrics") else train_evaluator.run(train_loader)
    print(f"epoch {trainer.state.epoch}: train {state.metrics}, validation {evaluator.run(validation_loader).metrics}")


truth.time_calls(trainer, "run", "gradient")
truth.time_calls(train_evaluator, "run", "validation")
truth.time_calls(evaluator, "run", "validation")
trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: truth.count_step(len(trainer.state.batch[1])))
trainer.run(train_loader, max_epochs=5)
truth.finish(model)
