"""cluster/ and infra/, checked offline by their own tools, and read as the engine reads them."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jsonschema
import pytest
import yaml
from cfnlint.api import lint
from cfnlint.decode import cfn_yaml
from loopback_site import REPOSITORY

from mammo_ray.cli import jobs
from mammo_ray.engine import autoscaler

TEMPLATE = REPOSITORY / "infra/aws.yaml"
LAUNCHER = REPOSITORY / "cluster/aws.yaml"


def kuberay(name):
    return yaml.safe_load((REPOSITORY / f"cluster/kuberay/{name}.yaml").read_text())


@pytest.fixture(scope="module")
def template():
    return cfn_yaml.load(str(TEMPLATE))


@pytest.fixture(scope="module")
def launcher(template):
    from ray.autoscaler._private.util import prepare_config

    outputs = [{"OutputKey": key, "OutputValue": f"my-{key.lower()}"} for key in template["Outputs"]]
    described = json.dumps({"Stacks": [{"Outputs": outputs}]})
    filled = subprocess.check_output(
        [sys.executable, LAUNCHER.with_name("fill_aws.py")], input=described, text=True
    )
    assert "${" not in filled
    return prepare_config(yaml.safe_load(filled))


def test_the_launcher_file_passes_rays_validator(launcher):
    from ray.autoscaler._private.util import validate_config

    validate_config(launcher)
    assert launcher["head_setup_commands"] == launcher["worker_setup_commands"] == []
    assert "$RAY_HEAD_IP" in launcher["worker_start_ray_commands"][-1]


def test_ec2_would_accept_the_shape_of_each_node(launcher):
    from botocore.session import Session
    from botocore.validate import validate_parameters

    shape = Session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for node_type in launcher["available_node_types"].values():
        request = node_type["node_config"] | {"MinCount": 1, "MaxCount": 1}
        assert request.pop("SubnetIds") == ["my-subneta", "my-subnetb"]
        validate_parameters(request, shape)


def test_the_launcher_overrides_each_open_default_and_has_spot_workers_from_zero(launcher):
    assert launcher["auth_mode"] == "token"
    assert launcher["provider"]["use_internal_ips"]
    assert "--dashboard-host=127.0.0.1" in launcher["head_start_ray_commands"][-1]
    for name, node_type in launcher["available_node_types"].items():
        node, head = node_type["node_config"], name == launcher["head_node_type"]
        assert node["SecurityGroupIds"] == ["my-securitygroup"]
        assert node["IamInstanceProfile"] == {"Arn": "my-headprofile" if head else "my-workerprofile"}
        assert node.get("InstanceMarketOptions") == (None if head else {"MarketType": "spot"})
        assert node_type["min_workers"] == 0
        assert node["BlockDeviceMappings"][0]["Ebs"]["Encrypted"]


def test_the_template_passes_its_linter():
    assert lint(TEMPLATE.read_text()) == []


def test_the_template_opens_nothing_to_the_internet(template):
    def of_type(kind):
        return [each.get("Properties", {}) for each in template["Resources"].values() if each["Type"] == kind]

    (bucket,) = of_type("AWS::S3::Bucket")
    assert list(bucket["PublicAccessBlockConfiguration"].values()) == [True] * 4
    assert bucket["BucketEncryption"]
    rules = [
        rule for group in of_type("AWS::EC2::SecurityGroup") for rule in group.get("SecurityGroupIngress", [])
    ]
    assert all("SourceSecurityGroupId" in rule for rule in rules + of_type("AWS::EC2::SecurityGroupIngress"))
    assert not any(subnet.get("MapPublicIpOnLaunch") for subnet in of_type("AWS::EC2::Subnet"))


def test_roles_name_their_actions_and_resources(template):
    resources = template["Resources"]
    policies = [resources["NodePolicy"]["Properties"], *resources["HeadRole"]["Properties"]["Policies"]]
    for statement in (each for policy in policies for each in policy["PolicyDocument"]["Statement"]):
        actions = [statement["Action"]] if isinstance(statement["Action"], str) else statement["Action"]
        assert not any("*" in action for action in actions)
        # AWS allows no narrower resource for these.
        if statement["Resource"] == "*":
            assert all(re.match("ec2:Describe|ecr:GetAuthorizationToken", action) for action in actions)


def closed(schema):
    """Kubernetes drops unknown fields in silence. Here a misspelt one must fail."""
    if isinstance(schema, dict):
        inner = {key: closed(value) for key, value in schema.items()}
        return (
            {"additionalProperties": False} | inner
            if schema.get("type") == "object" and "properties" in schema
            else inner
        )
    return schema


@pytest.mark.parametrize("kind", ["raycluster", "rayjob"])
def test_kuberay_files_pass_their_schemas(kind):
    if "MAMMO_RAY_TEST_DATA" not in os.environ:
        pytest.skip("MAMMO_RAY_TEST_DATA does not name a folder with KubeRay's schemas in kuberay/")
    file = Path(os.environ["MAMMO_RAY_TEST_DATA"], f"kuberay/{kind}s.v1.schema.json")
    jsonschema.validate(kuberay(kind), closed(json.loads(file.read_text())))


def test_kuberay_pods_are_behind_a_token_and_the_network_policy():
    import ray

    spec = kuberay("raycluster")["spec"]
    head, guarded = spec["headGroupSpec"], kuberay("network-policy")["spec"]["podSelector"]["matchLabels"]
    assert (spec["authOptions"]["mode"], head["serviceType"], head["enableIngress"]) == (
        "token",
        "ClusterIP",
        False,
    )
    assert all(
        group["template"]["metadata"]["labels"] == guarded for group in (head, *spec["workerGroupSpecs"])
    )
    assert spec["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
    assert kuberay("rayjob")["spec"]["clusterSelector"] == {
        "ray.io/cluster": kuberay("raycluster")["metadata"]["name"]
    }


def cpus_and_gpus(config):
    return [(each.get("CPU", 0), each.get("GPU", 0)) for each in autoscaler.possible_workers(config)]


def test_the_engine_reads_the_launchers_limits_from_its_own_autoscaler(launcher, tmp_path):
    (tmp_path / "ours.yaml").write_text(yaml.safe_dump(launcher))
    commands = [None, ["monitor.py", "--gcs-address=10.0.0.1:6380", "--autoscaling-config=/another.yaml"]]
    commands += [["monitor.py", "--gcs-address=10.0.0.1:6379", f"--autoscaling-config={tmp_path}/ours.yaml"]]
    with mock.patch(
        "psutil.process_iter", lambda _: [SimpleNamespace(info={"cmdline": each}) for each in commands]
    ):
        config = autoscaler.autoscaler_config("10.0.0.1:6379")
        assert autoscaler.autoscaler_config("10.0.0.1:7000") is None
    assert cpus_and_gpus(config) == [(0, 1)] * 4 + [(8, 0)] * 4
    assert cpus_and_gpus(config | {"max_workers": 2}) == [(0, 1)] * 2


def test_the_engine_reads_kuberays_limits_where_it_may(monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("RAY_CLUSTER_NAME", "mammo-ray")
    monkeypatch.setattr(autoscaler, "_namespace", lambda: "default")
    cluster = kuberay("raycluster")
    cluster["metadata"]["namespace"] = "default"
    get = "ray.autoscaler._private.kuberay.node_provider.KubernetesHttpApiClient.get"
    with mock.patch(get, side_effect=[cluster, PermissionError()]) as asked:
        assert cpus_and_gpus(autoscaler.autoscaler_config("10.0.0.1:6379")) == [(0, 1)] * 4 + [(4, 0)] * 4
        assert autoscaler.autoscaler_config("10.0.0.1:6379") is None
    asked.assert_called_with("rayclusters/mammo-ray")


def job_arguments(monkeypatch, variable, *given):
    name, _, value = variable.partition("=")
    monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "argv", ["jobs/cbam.py", *given])
    with mock.patch.object(jobs, "main") as main:
        jobs.preset_job("cbam")
    return main.call_args.args[0]


def test_both_definitions_give_a_bare_job_its_data_and_its_own_run_folder(launcher, monkeypatch):
    on_aws = shlex.split(launcher["docker"]["run_options"][-1])[1]
    on_kubernetes = kuberay("kustomization")["configMapGenerator"][0]["literals"][-1]
    bare = job_arguments(monkeypatch, on_aws)
    assert bare == job_arguments(monkeypatch, on_kubernetes)
    assert bare[:4] == ["run", "cbam", "--data", "mammograms=s3://my-bucket/datasets/mammograms"]
    assert bare[-2:] == ["--out", "s3://my-bucket/runs/cbam"]
    assert job_arguments(monkeypatch, on_aws, "--set", "epochs=1") == [*bare, "--set", "epochs=1"]
    assert job_arguments(monkeypatch, on_aws, "--out=elsewhere") == ["run", "cbam", "--out=elsewhere"]
    assert job_arguments(monkeypatch, on_aws, "--data=external=x") == [*bare, "--data=external=x"]
    assert job_arguments(monkeypatch, on_aws, "--data", "mammograms=x")[2:] == ["--data", "mammograms=x"]


def test_an_upload_holds_code_and_studies_but_no_data_or_keys(tmp_path):
    from ray._private.runtime_env.packaging import _dir_travel

    wanted = {"jobs/mstl.py", "mammo_ray/report/page.css", "mine.yaml", "studies/other.yaml"}
    private = {"lesions/roi/a.parquet", "manifest.csv", "IM0001", "keys.env", ".env", "my-cluster.yaml"}
    for name in wanted | private:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / ".rayignore").write_bytes((REPOSITORY / ".rayignore").read_bytes())
    sent = []
    _dir_travel(tmp_path, [], sent.append, include_gitignore=True)
    assert {str(file.relative_to(tmp_path)) for file in sent if file.is_file()} == wanted


def test_the_image_gets_all_that_it_copies_and_jobs_can_run_bare():
    allowed = re.findall(r"^!(.*?)/?$", (REPOSITORY / ".dockerignore").read_text(), re.MULTILINE)
    copies = re.findall("^COPY (.*)", (REPOSITORY / "infra/Dockerfile").read_text(), re.MULTILINE)
    assert {source for line in copies for source in line.split()[:-1]} == set(allowed)
    for script in REPOSITORY.glob("jobs/*.py"):
        assert os.access(script, os.X_OK)
        assert script.read_text().startswith("#!/usr/bin/env python\n")


def test_only_the_launchers_gpu_nodes_show_their_card_to_the_container(launcher):
    showing = [
        name
        for name, node_type in launcher["available_node_types"].items()
        if "--env NVIDIA_VISIBLE_DEVICES=all" in node_type.get("docker", {}).get("worker_run_options", [])
    ]
    assert showing == ["gpu"]
    image = (REPOSITORY / "infra/Dockerfile").read_text()
    assert "NVIDIA_VISIBLE_DEVICES" not in image
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in image


def test_a_prediction_job_without_out_is_refused_before_it_scores(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["jobs/predict.py", "s3://bucket/model", "s3://bucket/data"])
    with pytest.raises(SystemExit, match="2"):
        jobs.job("predict")
    assert "needs --out" in capsys.readouterr().err
