"""An S3 server and a Ray cluster, in namespaces of their own: only loopback, and no other process in sight.

Tests run outside and call a `Site` through a Unix socket. When its process ends, all that it started ends.
"""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from multiprocessing.managers import BaseManager
from pathlib import Path

import psutil
import yaml

from mammo_ray.storage import Location

REPOSITORY = Path(__file__).parents[2]
BUCKET = Location.of("s3://site")
OBJECT_STORE_BYTES = 80 * 2**20
UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
UNSHARE += ["--map-root-user"] if os.geteuid() else []
_S3_PORT = 8333
_DASHBOARD = "http://127.0.0.1:8265"


def wait_until(condition, what, seconds=400, pause=0.2):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Gave up waiting for {what}.")
        time.sleep(pause)
    return found


def can_isolate():
    if not (shutil.which("unshare") and shutil.which("ip")):
        return False
    return subprocess.run([*UNSHARE, "ip", "link", "set", "lo", "up"], capture_output=True).returncode == 0


class _Manager(BaseManager):
    pass


@contextmanager
def open_site(folder, **variables):
    """`folder` must have a short path, because Ray keeps sockets in it. Every node gets `variables`."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(folder),
        "RAY_TMPDIR": str(folder),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_worker_niceness": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(folder / "head-only/hub-home"),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{_S3_PORT}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": secrets.token_hex(10),
        "AWS_SECRET_ACCESS_KEY": secrets.token_hex(20),
    }
    # The shell stays as the namespace's first process, which reaps what a killed node leaves.
    shell = ["sh", "-c", 'ip link set lo up && "$@"; exit', "sh", sys.executable, __file__]
    with subprocess.Popen(
        [*UNSHARE, *shell], env=environment | variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as server:
        try:
            assert server.stdout.readline() == b"ready\n"
            _Manager.register("site")
            manager = _Manager(str(folder / "socket"), b"")
            manager.connect()
            yield manager.site()
        finally:
            server.kill()


class Site:
    def __init__(self):
        self._folder = Path.home()
        self._workers, self._jobs, self._started = {}, {}, 0
        self._cpu_seconds = {}
        # Each worker node covers this folder with an empty one.
        (self._folder / "head-only").mkdir()

    def folder(self):
        return self._folder

    def secrets(self):
        return [os.environ[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN")]

    def call(self, function, *arguments):
        """For whatever needs the network in here, such as the methods of an S3 `Location`."""
        return function(*arguments)

    def start_storage(self):
        if weed := shutil.which("weed"):
            (data := self._folder / "s3").mkdir(exist_ok=True)
            # Its parts meet at fixed names in /tmp, where two servers would reach each other's. So the data
            # folder becomes its /tmp, once the program, which may lie there too, is open.
            own_tmp = 'exec 3<"$0" && mount --bind "$1" /tmp && shift && exec /proc/self/fd/3 "$@"'
            command = ["unshare", "--mount", "sh", "-c", own_tmp, weed, data]
            command += ["server", "-ip=127.0.0.1", "-s3", f"-s3.port={_S3_PORT}", "-dir=/tmp"]
            command += ["-master.volumeSizeLimitMB=256", "-volume.max=40", "-master.telemetry=false"]
        else:
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(_S3_PORT)]
        self._storage = self._start("storage", command)
        wait_until(lambda: _listens(_S3_PORT), "the S3 server")
        BUCKET.fs.makedirs(BUCKET.path, exist_ok=True)

    def stop_storage(self):
        _kill(self._storage)

    def upload(self, folder, target):
        for file in Location.of(folder).files():
            file.copy_to(target / str(Path(file.path).relative_to(folder)))

    def download(self, source, folder):
        for file in source.files():
            file.copy_to(Location.of(folder) / file.uri.removeprefix(f"{source}/"))

    def start_head(self, autoscaling=None):
        """Without CPUs, and in the repository's root, as the definitions in cluster/ start it."""
        command = _ray_start("--head", "--num-cpus=0", "--dashboard-host=127.0.0.1")
        if autoscaling:
            (file := self._folder / "autoscaling.yaml").write_text(yaml.safe_dump(autoscaling))
            command.append(f"--autoscaling-config={file}")
        self._start_node("head", command)

    def start_worker(self, **variables):
        self._started += 1
        address = f"127.0.0.{1 + self._started}"
        # Each node unpacks and removes its own copy of an uploaded folder, as on a disk of its own.
        own = ("~/head-only", "~/ray/session_latest/runtime_resources")
        mounts = "".join(f"mount -t tmpfs none {folder} && " for folder in own)
        hide = ["unshare", "--mount", "sh", "-c", mounts + 'exec "$@"', "sh"]
        options = ["--address=127.0.0.1:6379", f"--node-ip-address={address}", "--num-cpus=1"]
        options.append("--dashboard-agent-listen-port=0")
        self._workers[address] = self._start_node(address, [*hide, *_ray_start(*options)], **variables)

    def live_workers(self):
        from ray.util.state import list_nodes

        return [
            node.node_ip for node in list_nodes(_DASHBOARD) if node.state == "ALIVE" and not node.is_head_node
        ]

    def task_names(self):
        from ray.util.state import list_tasks

        return {task.name for task in list_tasks(_DASHBOARD, limit=10_000, raise_on_missing_output=False)}

    def reservations(self):
        from ray.util.state import list_placement_groups

        return list_placement_groups(_DASHBOARD, filters=[("state", "!=", "REMOVED")])

    def submit(self, *arguments):
        """Runs `ray job submit` with `arguments`, and gives a name for `outcome`."""
        name = f"job{len(self._jobs)}"
        self._jobs[name] = self._start(name, ["ray", "job", "submit", *arguments], RAY_ADDRESS=_DASHBOARD)
        return name

    def running(self, job):
        return self._jobs[job].poll() is None

    def outcome(self, job):
        """The exit status of `ray job submit`, and what it printed."""
        wait_until(lambda: not self.running(job), f"{job} to end", 900)
        return self._jobs[job].returncode, (self._folder / f"{job}.log").read_text()

    def pause_trainer(self):
        (self._trainer,) = _processes(lambda command: command.startswith("ray::RayTrainWorker"))
        self._trainer.suspend()

    def resume_trainer(self):
        self._trainer.resume()

    def kill_trainer(self):
        self._trainer.kill()

    def kill_trainers_node(self):
        (address,) = [name for name, node in self._workers.items() if node in self._trainer.parents()]
        _kill(self._workers.pop(address))

    def kill_trial(self):
        for trial in _processes(lambda command: command.startswith("ray::ImplicitFunc")):
            trial.kill()
        self._trainer.kill()

    def kill_driver(self):
        for driver in _processes(lambda command: command.startswith("python jobs/")):
            driver.kill()
        self._trainer.kill()

    def usage(self):
        """CPU seconds of all processes as each was last seen, and the largest private memory of a trainer."""
        largest = 0
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                self._cpu_seconds[process] = sum(process.cpu_times()[:2])
                if " ".join(process.cmdline()).startswith("ray::RayTrainWorker"):
                    largest = max(largest, process.memory_full_info().uss)
        return sum(self._cpu_seconds.values()), largest

    def _start_node(self, name, command, **variables):
        node = self._start(name, command, **variables)
        log = self._folder / f"{name}.log"
        wait_until(lambda: "--block" in log.read_text() or node.poll() is not None, f"the node {name}")
        assert node.poll() is None, log.read_text()
        return node

    def _start(self, name, command, **variables):
        environment = os.environ | {"PYTHONUNBUFFERED": "1"} | variables
        with (self._folder / f"{name}.log").open("a") as log:
            return psutil.Popen(command, stdout=log, stderr=log, cwd=REPOSITORY, env=environment)


def _ray_start(*options):
    # Port 0 is any free one, since all nodes share this machine.
    common = ["--min-worker-port=0", "--max-worker-port=0", f"--object-store-memory={OBJECT_STORE_BYTES}"]
    return ["ray", "start", "--block", "--disable-usage-stats", *common, *options]


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _processes(matches):
    return [
        each for each in psutil.process_iter(["cmdline"]) if matches(" ".join(each.info["cmdline"] or []))
    ]


def _kill(process):
    for each in (*process.children(recursive=True), process):
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()


if __name__ == "__main__":
    assert os.getppid() == 1, "Start this with open_site, which hides all other processes from it."
    site = Site()
    _Manager.register("site", lambda: site)
    server = _Manager(str(Path.home() / "socket"), b"").get_server()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print("ready", flush=True)
    # Until the test run's end of the pipe closes, however that comes about.
    sys.stdin.read()
