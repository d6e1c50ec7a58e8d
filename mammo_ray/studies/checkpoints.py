"""Finding the weights that an arm starts from, and naming them."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mammo_ray.errors import UserError
from mammo_ray.naming import digest
from mammo_ray.plugins import Plugin, offering
from mammo_ray.settings import HUB, Stage
from mammo_ray.storage import Location
from mammo_ray.studies.plan import InitialWeights

UNKNOWN_PATIENTS = (
    "Some arms start from weights that the user supplied. mammo-ray cannot know which patients those weights "
    "have seen. If they saw any of these test patients, the figures are too high."
)
_HUB_FILES = ("model.safetensors", "pytorch_model.bin")


class PretrainedWeights:
    """Names a tag's weights by the tag, and a checkpoint by its content."""

    def __init__(self, plugins: tuple[Plugin, ...]) -> None:
        self._plugins = plugins
        self._contents: dict[str, str] = {}

    def initial(self, stage: Stage, fold: int | None) -> InitialWeights | None:
        network = stage.network
        if not network.weights:
            return InitialWeights(digest(network.backbone, stage.input.size)) if network.pretrained else None
        if network.weights not in self._contents:
            self._contents[network.weights] = hashlib.sha256(read_checkpoint(network.weights)).hexdigest()
        plugin = offering(self._plugins, "network", network.backbone)
        content = self._contents[network.weights], network.weights_prefix, plugin and plugin.digest
        return InitialWeights(digest(network.backbone, stage.input.size, content))


def read_checkpoint(name: str) -> bytes:
    if name.startswith(HUB):
        return _from_the_hub(name)
    file = Location.of(name)
    file.require_reachable()
    if file.is_dir() or not file.exists():
        raise UserError(f"network.weights is {name}, which is not a file. Correct the path.")
    return file.read_bytes()


@contextmanager
def quiet_hub() -> Iterator[None]:
    levels = {logger: logger.level for logger in map(logging.getLogger, ("huggingface_hub", "timm"))}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def _from_the_hub(name: str) -> bytes:
    from huggingface_hub import hf_hub_download

    path, _, revision = name.removeprefix(HUB).partition("@")
    parts = path.split("/", 2)
    for file in parts[2:] or _HUB_FILES:
        try:
            with quiet_hub():
                return Path(
                    hf_hub_download("/".join(parts[:2]), file, revision=revision or None)
                ).read_bytes()
        except Exception as error:
            cause = type(error).__name__
    raise UserError(
        f"Cannot get {name} from huggingface.co ({cause}). Check the name and the connection. Unless the "
        f"file is {' or '.join(_HUB_FILES)}, name it too: {HUB}OWNER/MODEL/FILE."
    )
