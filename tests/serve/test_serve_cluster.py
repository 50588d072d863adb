"""What `serve --ray` refuses before it touches Ray. cluster_checks.py has the rest."""

import pytest

import omni_cpp as omni
from omni_cpp.serve.deploy import cluster
from omni_cpp.serve.settings import Settings


def test_joining_a_ray_needs_a_key(monkeypatch):
    monkeypatch.setattr(cluster, "_ray", lambda *_: pytest.fail("it went on to Ray"))
    with pytest.raises(omni.Error, match="--api-key"):
        cluster.serve(Settings(model="any", ray=True, ray_address="127.0.0.1:6399"), print)
