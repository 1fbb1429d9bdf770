"""deploy/ and its docs agree with the server. `.ci/check-deploy` checks the files' syntax."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from service.settings import Settings
from tests.support.server import ROOT

DEPLOY = ROOT / "deploy"
ALERTS = (DEPLOY / "monitoring" / "alerts.yaml").read_text()
MANIFESTS = sorted((DEPLOY / "kubernetes").glob("*.yaml"))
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
    files += [OPERATIONS, ROOT / "docs" / "deployment.md"]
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
