"""A saved model as the start of a new study."""

from mammo_ray.errors import UserError
from mammo_ray.inference.provenance import blind_spot, overlap
from mammo_ray.inference.record import SavedNetwork, read_model_record
from mammo_ray.naming import digest
from mammo_ray.settings import Network, Stage
from mammo_ray.storage import Location
from mammo_ray.studies.cohort import Cohort
from mammo_ray.studies.fit_store import COMPONENTS, FitStore, holds_weights
from mammo_ray.studies.plan import InitialWeights


class StartingModel:
    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.record = read_model_record(folder)
        self._used: dict[InitialWeights, SavedNetwork] = {}

    def initial(self, stage: Stage, fold: int | None) -> InitialWeights:
        """The saved network most like `stage`. New folds take the saved ones in turn."""
        networks = self.record.folds[(fold or 0) % len(self.record.folds)].networks
        usable = [saved for saved in networks if saved.stage.network.backbone == stage.network.backbone]
        if not usable:
            held = ", ".join(sorted({saved.stage.network.backbone for saved in networks}))
            raise UserError(
                f"Stage {stage.name} uses {stage.network.backbone}, but {self.folder} holds {held}. "
                "Run the study that made the model, or set network.backbone."
            )
        saved = max(usable, key=lambda saved: saved.stage.input == stage.input)
        same_head = (saved.stage.input, saved.stage.task) == (stage.input, stage.task) and _head(
            saved.stage.network
        ) == _head(stage.network)
        initial = InitialWeights(digest(saved.backbone.rpartition("/")[2], same_head), with_head=same_head)
        self._used[initial] = saved
        return initial

    def require_unseen(self, cohort: Cohort) -> None:
        """Test patients must be new to the model, and validation patients must not have trained it."""
        roles = cohort.splits().query("scheme == 'patient'")
        for used_as, seen in (
            (["test", "external"], self.record.seen),
            (["validation"], self.record.trained_on),
        ):
            rows = cohort.samples[
                cohort.samples["patient"].isin(roles["patient"][roles["role"].isin(used_as)])
            ]
            for name, part in rows.groupby("dataset"):
                ids = cohort.datasets[str(name)].card.ids
                if reason := blind_spot(seen, ids):
                    raise UserError(f"The data of {self.folder} could leak into {name}: {reason}")
                known = part["patient_id"][overlap(seen, part, ids)]
                if len(known):
                    raise UserError(
                        f"{self.folder} has seen {known.nunique()} of the {used_as[0]} patients in {name} (such as "
                        f"{known.iloc[0]}), by id or by picture, which would inflate every figure. Remove them, "
                        "or ingest each dataset with its own --source if only the ids look alike."
                    )

    def copy_weights(self, store: FitStore) -> None:
        """Into the run folder, which workers can reach wherever the model lies."""
        for initial, saved in self._used.items():
            for part in COMPONENTS:
                target, checksum = store.initial_weights(initial, part), saved.checksums.get(part)
                if not holds_weights(target, checksum):
                    file = self.folder / getattr(saved, part)
                    target.write_bytes(file.read_checked(checksum, "Copy the model again."))


def _head(network: Network) -> tuple:
    attention = network.attention, network.attention_reduction
    return *attention, network.pooling, network.dense, network.activation, network.output
