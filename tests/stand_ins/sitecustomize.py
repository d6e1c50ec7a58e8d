"""With this folder on PYTHONPATH, Ray's workers act out what a machine without a GPU cannot do.

STAND_IN names the act, and each time it is played a line goes to the file STAND_IN_LOG.
"""

import os
import sys
from pathlib import Path

import wrapt


def log(line):
    with Path(os.environ["STAND_IN_LOG"]).open("a") as file:
        print(line, file=file)


def working_card(cards):
    cards.card_problem = lambda: None


def cpu_in_place_of_the_card(worker):
    def get_device():
        log(worker.ray.get_runtime_context().get_assigned_resources())
        return worker.torch.device("cpu")

    worker.ray.train.torch.get_device = get_device


def out_of_memory(learner):
    def step(*arguments):
        log("step")
        raise learner.torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    learner.Learner.backward = step


ACTS = {
    "card": {"mammo_ray.training.cards": working_card, "mammo_ray.engine.worker": cpu_in_place_of_the_card},
    "out-of-memory": {"mammo_ray.training.learner": out_of_memory},
}
if any(argument.endswith("default_worker.py") for argument in sys.orig_argv):
    for module, act in ACTS[os.environ["STAND_IN"]].items():
        wrapt.register_post_import_hook(act, module)
