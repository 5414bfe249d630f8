"""The Kubernetes examples."""

import kubernetes_validate
import pytest
import yaml

from tests.processes import ROOT


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_deployment_fits_the_strict_schema_and_uses_our_probe(engine):
    deployment = yaml.safe_load((ROOT / "examples" / engine / "deployment.yaml").read_text())
    kubernetes_validate.validate(deployment, "1.33", strict=True)
    pod = deployment["spec"]["template"]["spec"]
    assert pod["enableServiceLinks"] is False
    assert pod["containers"][0]["livenessProbe"]["httpGet"]["path"] == "/admission/live"
    pod["misspelt"] = True
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(deployment, "1.33", strict=True)
