"""A base class that the Trainers of both of Lightning's packages take for a callback of their own."""

from importlib.metadata import version

import lightning.pytorch
from packaging.version import Version

Callback = lightning.pytorch.Callback

if Version(version("pytorch-lightning")) < Version("2.6"):  # from then on, either package's callback will do
    import pytorch_lightning

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[no-redef, misc]
        @property
        def state_key(self) -> str:
            """A Trainer takes the other package's `state_dict` for an override, and then refuses two equal keys."""
            return f"{type(self).__qualname__}{id(self)}"
