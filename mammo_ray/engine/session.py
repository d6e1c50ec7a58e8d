"""Joining the user's cluster, or starting a private Ray on this machine.

This module sets Ray's switches, so it must be imported before Ray is; `engine/__init__.py` sees to that.
"""

import copy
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
from unittest import mock

import psutil

from mammo_ray.scratch import scratch_folder
from mammo_ray.storage import Location
from mammo_ray.training.allocator import KEEP_FREED_MEMORY

# `ray job submit` sets RAY_ADDRESS too.
ON_CLUSTER = os.environ.get("RAY_ADDRESS", "local") != "local"

_EVERYWHERE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # The newer parquet reader starts a pool of actors on every pass.
    "RAY_DATA_USE_DATASOURCE_V2": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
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
_EMBEDDED = _LOOPBACK | {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    "NCCL_SOCKET_IFNAME": socket.if_indextoname(1),
}
# In a Ray worker, or after the user's own `ray.init`, the choice has been made.
_CONNECTED = "ray" in sys.modules and sys.modules["ray"].is_initialized()
for _name, _value in (_EVERYWHERE | ({} if ON_CLUSTER or _CONNECTED else _EMBEDDED)).items():
    os.environ.setdefault(_name, _value)

import ray  # noqa: E402

from mammo_ray.engine.capacity import Capacity, measure_capacity, require_shared  # noqa: E402

_OBJECT_STORE_BYTES = 2 * 2**30
_UNWATCHED = {"enable_metrics_collection": False, "task_events_report_interval_ms": 0}
_WORKER_ENVIRONMENT = {
    # Workers need the real home for ~/.aws.
    "env_vars": {"HOME": str(Path.home())},
    "worker_process_setup_hook": "mammo_ray.start_up.collect_garbage_rarely",
}
_embedded = False


@contextmanager
def ray_session(
    shared: Sequence[Location] = (), log: Location | None = None, dashboard: bool = False
) -> Iterator[Capacity]:
    """Ray, for the length of the block. Every node must see `shared`; Ray's own lines go to `log`."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            handler = stack.enter_context(_logging_to(log))
            stack.enter_context(_joined() if ON_CLUSTER else _started(dashboard))
            # `ray.init` takes every handler off this logger.
            logging.getLogger("ray").addHandler(handler)
        capacity = measure_capacity(embedded=_embedded)
        require_shared(shared, capacity)
        yield capacity


def has_cluster() -> bool:
    return ON_CLUSTER or ray.is_initialized()


def dashboard_notice() -> str:
    url = ray._private.worker.get_dashboard_url()
    return f"Ray's dashboard: http://{url} (token {os.environ['RAY_AUTH_TOKEN']})"


@contextmanager
def _joined() -> Iterator[None]:
    # A job's own runtime environment already applies, and Ray refuses a second value for the same name.
    own = {name: os.environ[name] for name in _EVERYWHERE} | KEEP_FREED_MEMORY
    with mock.patch.dict(os.environ, RAY_OVERRIDE_JOB_RUNTIME_ENV="1"):
        ray.init(runtime_env={"env_vars": own}, log_to_driver=False, configure_logging=False)
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _started(dashboard: bool) -> Iterator[None]:
    global _embedded
    # The user's program may have imported Ray before the switches above were set.
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    ray._raylet.Config.initialize("")  # type: ignore[attr-defined]
    with scratch_folder() as folder:
        scratch, before = str(folder), set(psutil.Process().children(recursive=True))
        # Without this file in HOME, Ray asks the cloud metadata addresses where it is running.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
        try:
            with mock.patch.dict(os.environ, KEEP_FREED_MEMORY | _LOOPBACK, HOME=scratch):
                ray.init(
                    address="local",
                    include_dashboard=dashboard,
                    object_store_memory=min(_OBJECT_STORE_BYTES, psutil.virtual_memory().available // 4),
                    runtime_env=copy.deepcopy(_WORKER_ENVIRONMENT),
                    log_to_driver=False,
                    configure_logging=False,
                    _temp_dir=scratch,
                    # Only the dashboard reads these, and gathering them takes a few percent of a laptop.
                    _system_config={} if dashboard else _UNWATCHED,
                )
            _embedded = True
            if not dashboard:
                # It polls every log ten times a second, for a driver that does not listen.
                ray._private.worker._global_node.kill_log_monitor()  # type: ignore[attr-defined]
            with _terminate_as_interrupt():
                yield
        finally:
            _embedded = False
            started = set(psutil.Process().children(recursive=True)) - before
            try:
                ray.shutdown()
            finally:
                _end(started)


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
    import ray.data  # Each library installs its own terminal handler on import.

    names = [name for name in logging.root.manager.loggerDict if name.split(".")[0] == "ray"]
    loggers = [logger for name in names if (logger := logging.getLogger(name)).handlers or name == "ray"]
    with tempfile.NamedTemporaryFile("w+") as file, ExitStack() as restore:
        handler = logging.StreamHandler(file)
        handler.setLevel(logging.INFO)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        for logger in loggers:
            restore.enter_context(mock.patch.multiple(logger, handlers=[handler], propagate=False))
        ray.data.DataContext.get_current().print_on_execution_start = False
        try:
            yield handler
        finally:
            if log:
                with suppress(OSError):
                    log.write_bytes(Path(file.name).read_bytes())
