"""deploy/ and its docs agree with the server. `.ci/check-deploy` checks the files' syntax."""

import json
import os
import re
import socket
import ssl
import subprocess
import sys
import tempfile
import time

import httpx
import pytest
import yaml
from distributed import Client, Security
from prometheus_client.parser import text_string_to_metric_families

import sortyard
from service.core.settings import Settings
from tests.support.server import ROOT

DEPLOY = ROOT / "deploy"
ALERTS = (DEPLOY / "monitoring" / "alerts.yaml").read_text()
MANIFESTS = sorted((DEPLOY / "kubernetes").glob("*.yaml"))
CLUSTER = DEPLOY / "cluster"
COMPOSE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())
COMM = "DASK_DISTRIBUTED__COMM__"
ROLES = ["client", "scheduler", "worker"]
OPERATIONS = ROOT / "docs" / "operations.md"
# Their series appear only once such a request has been made.
OPEN_LABELS = {"route", "outcome"}
# Prometheus adds these.
TARGET_LABELS = {"job", "instance"}


def selectors():
    """Each metric that an alert or a panel names, with its label matchers."""
    panels = json.loads((DEPLOY / "monitoring" / "dashboard.json").read_text())["panels"]
    queries = "\n".join([ALERTS, *(target["expr"] for panel in panels for target in panel["targets"])])
    for name, matchers in re.findall(r"\b((?:sortyard|process)_\w+)(\{[^}]*\})?", queries):
        yield name, re.findall(r'(\w+)=~?"([^"]*)"', matchers)


def test_every_metric_and_label_is_served(plain):
    plain.check_works()
    response = plain.http.get("/metrics")
    assert response.status_code == 200
    samples = [sample for family in text_string_to_metric_families(response.text) for sample in family.samples]
    named = list(selectors())
    assert len(named) > 30
    for name, matchers in named:
        served = [sample.labels for sample in samples if sample.name == name]
        assert served, name
        for label, pattern in matchers:
            if label not in TARGET_LABELS:
                values = {labels[label] for labels in served}
                assert label in OPEN_LABELS or set(pattern.split("|")) <= values, (name, label)


def test_every_alert_has_a_section_and_a_unit_test():
    alerts = set(re.findall(r"alert: (\w+)", ALERTS))
    assert alerts and alerts == set(re.findall(r"^### (Sortyard\w+)$", OPERATIONS.read_text(), re.MULTILINE))
    assert alerts == set(re.findall(r"alertname: (\w+)", (DEPLOY / "monitoring" / "alerts.test.yaml").read_text()))


def test_every_variable_is_a_setting():
    files = [ROOT / "Dockerfile", DEPLOY / "compose.yaml", DEPLOY / "sortyard.service", *MANIFESTS]
    files += [*CLUSTER.glob("*.yaml"), OPERATIONS, ROOT / "docs" / "deployment.md"]
    named = {name.lower() for file in files for name in re.findall(r"SORTYARD_(\w+)", file.read_text())}
    assert named and named - set(Settings.model_fields) == set()


@pytest.mark.parametrize(
    ("files", "grace"),
    [
        ([DEPLOY / "compose.yaml"], "stop_grace_period"),
        ([DEPLOY / "sortyard.service"], "TimeoutStopSec"),
        (MANIFESTS, "terminationGracePeriodSeconds"),
    ],
)
def test_the_grace_period_outlasts_the_drain(files, grace):
    text = "\n".join(file.read_text() for file in files)
    grace_seconds, drain_seconds = (int(re.search(rf'{key}[=: "]+(\d+)', text)[1]) for key in (grace, "DRAIN_TIMEOUT"))
    assert grace_seconds >= drain_seconds + 10


def manifest(name):
    return yaml.safe_load((CLUSTER / name).read_text())


def service(role):
    return COMPOSE["services"]["cluster-server" if role == "client" else role]


def pod(role):
    if role == "client":
        return manifest("server.yaml")["spec"]["template"]["spec"]
    return manifest("daskcluster.yaml")["spec"][role]["spec"]


def in_compose(role):
    """A role's variables, and the file behind each path at which it has a secret."""
    files = {f"/run/secrets/{name}": COMPOSE["secrets"][name]["file"] for name in service(role)["secrets"]}
    return service(role)["environment"], {path: DEPLOY / file for path, file in files.items() if "api-keys" not in path}


def in_kubernetes(role):
    [container] = pod(role)["containers"]
    [mount] = (mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] == "tls")
    [name] = (volume["secret"]["secretName"] for volume in pod(role)["volumes"] if volume["name"] == "tls")
    [files] = (
        secret["files"] for secret in manifest("kustomization.yaml")["secretGenerator"] if secret["name"] == name
    )
    variables = {variable["name"]: variable["value"] for variable in container["env"]}
    return variables, {f"{mount}/{os.path.basename(file)}": CLUSTER / file for file in files}


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("platform", [in_compose, in_kubernetes])
def test_every_role_requires_tls_and_holds_only_its_own_key(platform, role):
    variables, files = platform(role)
    assert variables[f"{COMM}REQUIRE_ENCRYPTION"] == "True"
    assert "SORTYARD_NO_AUTH" not in variables
    wanted = {"CA_FILE": "ca.crt", f"{role.upper()}__CERT": f"{role}.crt", f"{role.upper()}__KEY": f"{role}.key"}
    assert files == {variables[f"{COMM}TLS__{key}"]: CLUSTER / "tls" / name for key, name in wanted.items()}


def test_compose_keeps_dask_in_its_profile_and_off_the_host():
    assert [name for name, each in COMPOSE["services"].items() if "profiles" not in each] == ["sortyard"]
    assert COMPOSE["networks"]["dask"]["internal"]
    assert service("client")["ports"] == ["127.0.0.1:8001:8000"]
    assert service("client")["environment"]["SORTYARD_CLUSTER"] == service("worker")["command"][1]
    assert all(service(role)["read_only"] for role in ROLES)
    for each in (service("scheduler"), service("worker")):
        assert each["networks"] == ["dask"] and "ports" not in each
        assert each["healthcheck"] == {"disable": True}


def test_the_dask_cluster_suits_the_operator():
    cluster = manifest("daskcluster.yaml")
    address = f"tls://{cluster['metadata']['name']}-scheduler:8786"
    assert in_kubernetes("client")[0]["SORTYARD_CLUSTER"] == address
    assert in_kubernetes("worker")[0]["DASK_SCHEDULER_ADDRESS"] == address
    assert cluster["metadata"]["labels"]["app.kubernetes.io/name"] != "sortyard"
    exposed = cluster["spec"]["scheduler"]["service"]
    assert exposed["type"] == "ClusterIP"
    assert {port["name"]: port["port"] for port in exposed["ports"]} == {"tcp-comm": 8786, "http-dashboard": 8787}
    assert pod("worker")["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"


def test_the_policies_open_only_the_paths_that_dask_needs():
    cluster = manifest("daskcluster.yaml")["metadata"]
    dask = cluster["labels"] | {"dask.org/cluster-name": cluster["name"]}
    pods = {
        "server": ("sortyard", {"app.kubernetes.io/name": "sortyard"}),
        "scheduler": ("sortyard", dask | {"dask.org/component": "scheduler"}),
        "worker": ("sortyard", dask | {"dask.org/component": "worker"}),
        "neighbour": ("sortyard", {}),
        "caller": ("callers", {}),
        "operator": ("dask-operator", {}),
        "dns": ("kube-system", {}),
    }
    files = [DEPLOY / "kubernetes" / "networkpolicy.yaml", CLUSTER / "networkpolicy.yaml"]
    policies = [policy["spec"] for file in files for policy in yaml.safe_load_all(file.read_text())]

    def matches(selector, labels):
        listed = all(labels.get(term["key"]) in term["values"] for term in selector.get("matchExpressions", []))
        return listed and selector.get("matchLabels", {}).items() <= labels.items()

    def selects(peer, name):
        namespace, labels = pods[name]
        marks = {"kubernetes.io/metadata.name": namespace, "sortyard-client": str(name == "caller").lower()}
        inside = matches(peer["namespaceSelector"], marks) if "namespaceSelector" in peer else namespace == "sortyard"
        return inside and matches(peer.get("podSelector", {}), labels)

    def allows(name, direction, key, other, port):
        applied = [policy for policy in policies if direction in policy["policyTypes"] and selects(policy, name)]
        return not applied or any(
            any(selects(peer, other) for peer in rule[key])
            and ("ports" not in rule or port in [each["port"] for each in rule["ports"]])
            for policy in applied
            for rule in policy.get(direction.lower(), [])
        )

    ours, ports = {"server", "scheduler", "worker"}, [53, 8000, 8786, 8787, 40_000]
    assert {
        (source, target, port)
        for source in pods
        for target in pods
        for port in ports
        if {source, target} & ours
        and allows(source, "Egress", "to", target, port)
        and allows(target, "Ingress", "from", source, port)
    } == {
        ("caller", "server", 8000),
        ("server", "scheduler", 8786),
        ("worker", "scheduler", 8786),
        ("operator", "scheduler", 8787),
        *((source, "worker", port) for source in ("scheduler", "worker") for port in ports),
        *((source, "dns", 53) for source in ours),
    }


def make_certificates(folder):
    return subprocess.run(["sh", CLUSTER / "make-certificates", folder], capture_output=True).returncode


def test_the_sidecar_serves_where_its_application_calls(start):
    pod = yaml.safe_load((DEPLOY / "sidecar" / "pod.yaml").read_text())["spec"]
    both = *pod["initContainers"], *pod["containers"]
    settings, own = ({variable["name"]: variable["value"] for variable in one["env"]} for one in both)
    assert all({"name": "socket", "mountPath": "/run/sortyard"} in one["volumeMounts"] for one in both)
    with tempfile.TemporaryDirectory() as folder:
        env = {name: value.replace("/run/sortyard", folder) for name, value in (settings | own).items()}
        start(env=env | {"SORTYARD_DEVICE": "cpu"})
        with sortyard.Client(env["SORTYARD_URL"]) as client:
            assert client.sort([2, 1]) == [1, 2]


def test_certificates_are_private_and_never_overwritten(tmp_path):
    folder = tmp_path / "tls"
    assert make_certificates(folder) == 0
    made = {file.name: file.read_bytes() for file in folder.iterdir()}
    assert set(made) == {"ca.crt", *(f"{role}.{suffix}" for role in ROLES for suffix in ("crt", "key"))}
    assert folder.stat().st_mode & 0o777 == 0o700
    assert {file.stat().st_mode & 0o777 for file in folder.iterdir()} == {0o644}
    assert make_certificates(folder) != 0
    assert made == {file.name: file.read_bytes() for file in folder.iterdir()}
    assert "tls/" in (CLUSTER / ".gitignore").read_text().split()
    assert "deploy/cluster/tls" in (ROOT / ".dockerignore").read_text().split()


def test_the_scheduler_admits_only_its_own_certificates(tmp_path):
    ours, theirs, address_file = tmp_path / "ours", tmp_path / "theirs", tmp_path / "scheduler.json"
    assert make_certificates(ours) == make_certificates(theirs) == 0
    variables, files = in_kubernetes("scheduler")
    variables = {name: str(ours / files[value].name) if value in files else value for name, value in variables.items()}
    # The last of a repeated option counts.
    command = [sys.executable, "-m", "dask", *pod("scheduler")["containers"][0]["args"], "--host=127.0.0.1", "--port=0"]
    command += ["--dashboard-address=127.0.0.1:0", f"--scheduler-file={address_file}"]
    scheduler = subprocess.Popen(command, env=os.environ | variables | {"TMPDIR": str(tmp_path)})
    try:
        while not (address_file.exists() and address_file.read_text().endswith("}")):
            assert scheduler.poll() is None
            time.sleep(0.05)
        started = json.loads(address_file.read_text())
        security = Security(
            tls_ca_file=str(ours / "ca.crt"),
            tls_client_cert=str(ours / "client.crt"),
            tls_client_key=str(ours / "client.key"),
        )
        with Client(started["address"], security=security, set_as_default=False) as client:
            assert client.scheduler_info()["id"] == started["id"]

        def is_greeted(holder=None):
            context = ssl.create_default_context(cafile=ours / "ca.crt")
            context.check_hostname = False
            if holder:
                context.load_cert_chain(f"{holder}.crt", f"{holder}.key")
            with socket.create_connection(("127.0.0.1", int(started["address"].rpartition(":")[2])), 30) as plain:
                try:
                    with context.wrap_socket(plain) as connection:
                        return bool(connection.recv(1))
                except (ssl.SSLError, ConnectionError):
                    return False

        assert is_greeted(ours / "worker")
        assert not is_greeted()
        assert not is_greeted(theirs / "client")

        # The operator takes a 404 as its cue to remove workers by itself.
        with httpx.Client(base_url=f"http://127.0.0.1:{started['services']['dashboard']}", trust_env=False) as http:
            assert http.post("/api/v1/retire_workers", json={"n": 1}).status_code == 404
            assert {http.get(path).status_code for path in ("/health", "/json/identity.json")} == {404}
    finally:
        scheduler.kill()
        scheduler.wait()
