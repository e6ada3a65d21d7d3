"""The Kubernetes example: against the API's own schemas, against itself, and against the programs that it starts."""

import copy
import json
import os
import re
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import typer
import yaml
from kubernetes_validate import validate
from kubernetes_validate.utils import SchemaNotFoundError, ValidationError
from pydantic import ByteSize, TypeAdapter
from torch.distributed.run import get_args_parser

import eagle_train
from eagle_train.cli import app
from eagle_train.recipe.options import resolve
from eagle_train.teacher.served.http import API_KEY_VARIABLE

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "scripts/kubernetes"
OBJECTS = {
    f"{each['kind']}/{each['metadata']['name']}": each
    for file in sorted(EXAMPLE.glob("*.yaml"))
    for each in yaml.safe_load_all(file.read_text())
}
SERVER, TRAINER = (OBJECTS[name]["spec"]["template"] for name in ("Deployment/extraction", "Job/trainer"))
VERSIONS = "1.30", "1.37"
RECIPE = "/etc/eagle-train/recipe.yaml"
SHOW_ARGUMENTS = """#!{python}
import json, os, sys
folder = os.environ["PYTHONPATH"].split(":")[0]
print(json.dumps([sys.argv[1:], {{name: open(f"{{folder}}/{{name}}").read() for name in os.listdir(folder)}}]))
"""


def container(pod):
    (only,) = pod["spec"]["containers"]
    return only


def mounts(pod):
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    return {mount["mountPath"]: volumes[mount["name"]] for mount in container(pod)["volumeMounts"]}


def size(quantity):
    return TypeAdapter(ByteSize).validate_python(f"{quantity}B")


@pytest.fixture
def recipe(target, tmp_path):
    """As both pods see it, with a target that needs no download."""
    for pod in (SERVER, TRAINER):
        name = mounts(pod)[str(Path(RECIPE).parent)]["configMap"]["name"]
        text = OBJECTS[f"ConfigMap/{name}"]["data"][Path(RECIPE).name]
    (path := tmp_path / "recipe.yaml").write_text(f"{text}target:\n  model: {target}\n")
    return path


@pytest.mark.parametrize("version", VERSIONS)
def test_every_object_fits_its_strict_schema(version):
    assert {validate(each, version, strict=True) for each in OBJECTS.values()} == {version}


@pytest.mark.parametrize(
    "damage",
    [
        lambda job: job["spec"].update(completion_mode="Indexed"),
        lambda job: job["spec"].update(parallelism="two"),
        lambda job: container(job["spec"]["template"])["volumeMounts"][0].pop("mountPath"),
        lambda job: job["spec"]["template"]["spec"]["volumes"][1]["emptyDir"].update(size="1Gi"),
        lambda job: job.update(apiVersion="batch/v2"),
    ],
)
def test_the_schemas_refuse_a_damaged_job(damage):
    damage(job := copy.deepcopy(OBJECTS["Job/trainer"]))
    with pytest.raises((ValidationError, SchemaNotFoundError)):
        validate(job, VERSIONS[-1], strict=True)


def test_the_servers_pod_starts_vllm_as_the_printed_command_does(recipe, tmp_path):
    (vllm := tmp_path / "vllm").write_text(SHOW_ARGUMENTS.format(python=sys.executable))
    vllm.chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])

    def started(command):
        environment = os.environ | {"PATH": path, "TMPDIR": str(tmp_path)}
        return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)

    arguments, plugin = started([part.replace(RECIPE, str(recipe)) for part in container(SERVER)["command"]])
    printed, printed_plugin = started(["sh", "-c", eagle_train.plan(recipe)["extraction_command"]])
    ports = {port["name"]: port["containerPort"] for port in container(SERVER)["ports"]}
    assert arguments == [*printed, "--host", "0.0.0.0", "--port", str(ports["http"])]
    assert plugin == printed_plugin and "eagle_train_flight.py" in plugin

    flags = dict(pairwise(arguments))
    connector = json.loads(flags["--kv-transfer-config"])["kv_connector_extra_config"]
    (rule,) = OBJECTS["NetworkPolicy/extraction"]["spec"]["ingress"]
    assert connector["network"]["port"] == ports["states"]
    assert {port["port"] for port in rule["ports"]} == set(ports.values())
    assert rule["from"] == [{"podSelector": {"matchLabels": TRAINER["metadata"]["labels"]}}]
    assert int(flags["--data-parallel-size"]) == container(SERVER)["resources"]["limits"]["nvidia.com/gpu"]
    memory = mounts(SERVER)[str(Path(connector["shared_storage_path"]).parent)]["emptyDir"]
    assert size(memory["sizeLimit"]) >= 2e9 * connector["network"]["waiting_gb"]


def test_the_jobs_command_parses_and_finds_its_nodes_its_server_and_its_volume(recipe):
    job, trainer = OBJECTS["Job/trainer"]["spec"], container(TRAINER)
    program, *words = (
        word.replace("$(JOB_COMPLETION_INDEX)", "1") for word in trainer["command"] + trainer["args"]
    )
    launch = get_args_parser().parse_args(words)
    assert (program, launch.module, launch.training_script, launch.node_rank) == (
        "torchrun",
        True,
        "eagle_train",
        1,
    )
    assert int(launch.nnodes) == job["completions"] == job["parallelism"] == 2
    assert int(launch.nproc_per_node) == trainer["resources"]["limits"]["nvidia.com/gpu"] == 8
    assert launch.shutdown_timeout < TRAINER["spec"]["terminationGracePeriodSeconds"]
    meeting = OBJECTS[f"Service/{TRAINER['spec']['subdomain']}"]
    assert (
        launch.master_addr == f"trainer-0.{meeting['metadata']['name']}"
        and job["completionMode"] == "Indexed"
    )
    assert (meeting["spec"]["clusterIP"], meeting["spec"]["selector"]) == (
        "None",
        TRAINER["metadata"]["labels"],
    )

    name, *arguments = launch.training_script_args
    given = typer.main.get_command(app).commands[name].make_context(name, arguments).params
    (url,), service = given["server"], OBJECTS["Service/extraction"]["spec"]
    assert (name, str(given["recipe"]), url) == (
        "distill",
        RECIPE,
        f"http://extraction:{service['ports'][0]['port']}",
    )
    assert service["selector"] == SERVER["metadata"]["labels"]
    assert f"{url}/health" in TRAINER["spec"]["initContainers"][0]["command"][-1]
    (folder,) = {str(Path(path).parent) for path in (given["out"], *given["traffic"])}
    claim = OBJECTS[f"PersistentVolumeClaim/{mounts(TRAINER)[folder]['persistentVolumeClaim']['claimName']}"][
        "spec"
    ]
    assert claim["accessModes"] == ["ReadWriteMany"]
    assert size(claim["resources"]["requests"]["storage"]) > 1e9 * resolve(recipe, {}).store.max_gb


def test_the_pods_share_a_key_and_no_folder_and_have_shared_memory():
    assert {kind for volume in SERVER["spec"]["volumes"] for kind in volume} == {
        "name",
        "configMap",
        "emptyDir",
    }
    keys = [
        {each["name"]: each for each in container(pod)["env"]}[API_KEY_VARIABLE] for pod in (SERVER, TRAINER)
    ]
    secret = keys[0]["valueFrom"]["secretKeyRef"]
    assert keys[0] == keys[1]
    assert (
        f"secret generic {secret['name']} --from-literal={secret['key']}="
        in (ROOT / "docs/kubernetes.md").read_text()
    )
    for pod in (SERVER, TRAINER):
        memory, limit = mounts(pod)["/dev/shm"]["emptyDir"], container(pod)["resources"]["limits"]["memory"]
        assert memory["medium"] == "Memory" and size("16Gi") <= size(memory["sizeLimit"]) < size(limit)


def test_what_the_dockerfile_copies_is_enough_to_build_the_package(tmp_path):
    for line in re.findall(r"(?m)^COPY (.*)", (EXAMPLE / "Dockerfile").read_text()):
        *sources, place = line.split()
        for source in (ROOT / name for name in sources):
            (shutil.copytree if source.is_dir() else shutil.copy)(source, tmp_path / place)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=tmp_path, check=True)
    assert list(tmp_path.glob("dist/eagle_train-*.whl"))
