"""torchvision's ResNet-50 in a plain loop, with mixed precision."""

import sys

import torch
import truth
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset
from torchvision.models import resnet50
from torchvision.transforms import v2

CLASSES = 1000
variant = sys.argv[1]


class Photos(Dataset):
    def __init__(self):
        self.images = torch.randint(256, (64, 3, 224, 224), dtype=torch.uint8)
        self.augment = v2.Compose([v2.RandomResizedCrop(224), v2.RandomRotation(10)])

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        image = self.images[index % len(self.images)]
        if variant == "no_workers":
            image = self.augment(image)  # no_workers
        if variant == "pageable_floats":
            image = image / 255
        return image, index % CLASSES


def count_hits(hits, logits, labels):
    predictions = logits.argmax(dim=1)
    for label in range(CLASSES):  # accuracy_by_class
        hits[label] += ((predictions == label) & (labels == label)).sum().item()  # accuracy_by_class


def average_weights(average, model):
    for name, weight in model.state_dict().items():  # average_on_cpu
        average[name] = 0.99 * average[name] + 0.01 * weight.cpu()  # average_on_cpu


def main():
    with torch.device("cuda"):
        model = resnet50().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    scaler = torch.amp.GradScaler(enabled=variant == "grad_scaler")
    loader = DataLoader(
        Photos(),
        batch_size=8 if variant == "small_batch" else 128,
        num_workers=0 if variant == "no_workers" else 8,
        pin_memory=variant != "pageable_floats",
    )
    average = {name: weight.cpu() for name, weight in model.state_dict().items()}
    hits, seen, total_loss = [0] * CLASSES, [], 0.0
    for images, labels in loader:
        if variant == "pageable_floats":
            images, labels = images.cuda(), labels.cuda()  # pageable_floats
        else:
            images, labels = images.cuda(non_blocking=True), labels.cuda(non_blocking=True)
            images = images / 255
        with torch.autocast("cuda", torch.float16 if scaler.is_enabled() else torch.bfloat16):
            logits = model(images.contiguous(memory_format=torch.channels_last))
            loss = cross_entropy(logits, labels)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if variant == "loss_item":
            total_loss += loss.item()
        if variant == "accuracy_by_class":
            count_hits(hits, logits, labels)
        if variant == "average_on_cpu":
            average_weights(average, model)
        if variant == "empty_cache":
            torch.cuda.empty_cache()  # empty_cache
        if variant == "kept_batches":
            seen.append(images)  # kept_batches
        if truth.step_done():
            break


if __name__ == "__main__":
    main()
