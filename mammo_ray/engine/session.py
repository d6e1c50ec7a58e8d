"""Joining the user's cluster, or starting a private Ray on this machine. The process is left as it was."""

import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import ray

from mammo_ray.engine import ray_internals
from mammo_ray.engine.capacity import Capacity, measure_capacity, require_shared
from mammo_ray.process import attributes, environment
from mammo_ray.scratch import scratch_folder
from mammo_ray.storage import Location
from mammo_ray.training.allocator import KEEP_FREED_MEMORY

_EVERYWHERE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_DISABLE_DOCKER_CPU_WARNING": "1",
    # Tune would otherwise count 0-CPU trials against the cluster's size and sleep between looks at them.
    "TUNE_MAX_PENDING_TRIALS_PG": "64",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    # Weights & Biases would otherwise also report to its makers' error service.
    "WANDB_ERROR_REPORTING": "false",
}
# Binds every Ray service to loopback.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_EMBEDDED = {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    "NCCL_SOCKET_IFNAME": socket.if_indextoname(1),
}
_OBJECT_STORE_BYTES = 2 * 2**30
_embedded = False


@contextmanager
def ray_session(
    shared: Sequence[Location] = (), log: Location | None = None, dashboard: bool = False
) -> Iterator[Capacity]:
    """Ray, for the length of the block. Every node must see `shared`; Ray's own lines go to `log`."""
    with ExitStack() as stack:
        stack.enter_context(environment(_unless_set(_EVERYWHERE)))
        stack.enter_context(_without_progress_bars())
        if not ray.is_initialized():
            handler = stack.enter_context(_logging_to(log))
            stack.enter_context(_joined() if on_cluster() else _started(dashboard))
            # `ray.init` takes every handler off this logger.
            logging.getLogger("ray").addHandler(handler)
        capacity = measure_capacity(embedded=_embedded)
        require_shared(shared, capacity)
        yield capacity


def on_cluster() -> bool:
    """`ray job submit` sets RAY_ADDRESS too."""
    return os.environ.get("RAY_ADDRESS", "local") != "local"


def has_cluster() -> bool:
    return on_cluster() or ray.is_initialized()


def _unless_set(defaults: dict[str, str]) -> dict[str, str]:
    return {name: os.environ.get(name, value) for name, value in defaults.items()}


@contextmanager
def _joined() -> Iterator[None]:
    own = _unless_set(_EVERYWHERE)
    # A job's own runtime environment already applies, and Ray refuses a second value for the same name.
    with ray_internals.configured(own | {"RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"}):
        ray.init(
            runtime_env={"env_vars": own | KEEP_FREED_MEMORY}, log_to_driver=False, configure_logging=False
        )
        try:
            yield
        finally:
            ray.shutdown()


@contextmanager
def _started(dashboard: bool) -> Iterator[None]:
    global _embedded
    for_workers = {
        # Workers need the real home for ~/.aws.
        "env_vars": {"HOME": str(Path.home())},
        "worker_process_setup_hook": "mammo_ray.start_up.collect_garbage_rarely",
    }
    with (
        ray_internals.configured(_unless_set(_EVERYWHERE | _EMBEDDED) | _LOOPBACK),
        scratch_folder() as scratch,
    ):
        before = set(psutil.Process().children(recursive=True))
        # Without this file in HOME, Ray asks the cloud metadata addresses where it is running.
        (scratch / "ray_bootstrap_config.yaml").write_text("{}")
        try:
            with environment(KEEP_FREED_MEMORY | {"HOME": str(scratch)}):
                context = ray_internals.start_in(
                    scratch,
                    watched=dashboard,
                    address="local",
                    include_dashboard=dashboard,
                    object_store_memory=min(_OBJECT_STORE_BYTES, psutil.virtual_memory().available // 4),
                    runtime_env=for_workers,
                    log_to_driver=False,
                    configure_logging=False,
                )
            _embedded = True
            if dashboard:
                token = os.environ["RAY_AUTH_TOKEN"]
                print(f"Ray's dashboard: http://{context.dashboard_url} (token {token})", file=sys.stderr)
            with _terminate_as_interrupt():
                yield
        finally:
            _embedded = False
            started = set(psutil.Process().children(recursive=True)) - before
            try:
                ray.shutdown()
            finally:
                _end(started)


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    import ray.data

    with attributes(
        ray.data.DataContext.get_current(), enable_progress_bars=False, print_on_execution_start=False
    ):
        yield


def _end(processes: set[psutil.Process]) -> None:
    """Ray's workers notice their raylet's end only after a while; a user who pressed Ctrl-C should not wait."""
    for process in processes:
        with suppress(psutil.Error):
            if "ray" in " ".join(process.cmdline()):
                process.kill()


@contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def _logging_to(log: Location | None) -> Iterator[logging.Handler]:
    """Each of Ray's libraries has installed its own terminal handler on import."""
    names = [name for name in logging.root.manager.loggerDict if name.split(".")[0] == "ray"]
    loggers = [logger for name in names if (logger := logging.getLogger(name)).handlers or name == "ray"]
    with tempfile.NamedTemporaryFile("w+") as file, ExitStack() as restore:
        handler = logging.StreamHandler(file)
        handler.setLevel(logging.INFO)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        for logger in loggers:
            restore.enter_context(attributes(logger, handlers=[handler], propagate=False))
        try:
            yield handler
        finally:
            if log:
                with suppress(OSError):
                    log.write_bytes(Path(file.name).read_bytes())
