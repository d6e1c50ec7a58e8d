# One image for the head and all workers. From the repository's root:
#   docker build --platform linux/amd64 -f infra/Dockerfile -t mammo-ray .
# PyPI's torch brings its own CUDA libraries, so a node needs only NVIDIA's driver (580 or later) and container toolkit.
FROM python:3.11-slim-bookworm

# Ray's launcher copies files with rsync and starts workers over SSH; KubeRay's probes call wget.
# torch.compile needs a compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

# Jobs start here, which is what lets `ray job submit jobs/mstl.py` find its script.
WORKDIR /opt/mammo-ray

# Dependencies first, so that a change of code rebuilds little. The AWS autoscaler needs boto3.
COPY pyproject.toml ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        > requirements.txt \
    && pip install --no-cache-dir --requirement requirements.txt boto3

COPY README.md LICENSE ./
COPY mammo_ray mammo_ray
COPY jobs jobs
RUN pip install --no-cache-dir --no-deps --editable . && chmod a+rx jobs/*.py

# 1000 is also the launcher's SSH user, who owns the mounted token.
RUN useradd --create-home --uid 1000 ray && install -d -o ray -g ray /home/ray/.ray
USER 1000
# GKE mounts the driver under /usr/local/nvidia and leaves it to the image to look there.
ENV HOME=/home/ray \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ \
    HF_HUB_DISABLE_TELEMETRY=1
CMD ["bash"]
