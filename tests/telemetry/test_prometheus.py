"""The recipe and the alerts of docs/monitoring.md, as they are printed."""

import json
import re
import shutil
import subprocess

import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families

from django_redislock import LockBusy, LockLost, LockUnavailable, distributed_lock, signals
from django_redislock.testing import lose_lease

from ..support.children import ROOT

PAGE = (ROOT / "docs" / "monitoring.md").read_text()
[RULES] = re.findall(r"^```yaml\n(.*?)^```", PAGE, re.M | re.S)
[RECIPE] = re.findall(r"^## Prometheus.*?^```python\n(.*?)^```", PAGE, re.M | re.S)


@distributed_lock("order:{pk}", wait=0)
def pay(pk, work=lambda: None):
    work()


def scrape():
    """Each sample's value, but for histograms' buckets."""
    families = text_string_to_metric_families(prometheus_client.generate_latest().decode())
    samples = [one for family in families for one in family.samples if "redislock" in one.name]
    assert {one.labels.get("key") for one in samples} <= {"order:{pk}", None}
    return {one.name: one.value for one in samples if "le" not in one.labels}


@pytest.fixture
def recipe():
    names = {}
    exec(RECIPE, names)
    yield
    for signal in (*names["COUNTERS"], signals.lock_acquired, signals.lock_released):
        for receiver in ("observe_wait", "observe_hold", "count"):
            signal.disconnect(names[receiver])


@pytest.mark.usefixtures("recipe")
def test_the_recipe_reports_what_the_alerts_ask_for(server, holder):
    holder("order:1", ttl=600).kill()
    server.client.set("lock:foreign", "token")
    pay(2)
    with pytest.raises(LockBusy):
        pay(1)
    with pytest.raises(LockLost):
        pay(3, lose_lease)
    before = scrape()
    server.kill()
    with pytest.raises(LockUnavailable):
        pay(4)
    during = scrape()

    assert (before["redislock_stuck"], "redislock_stuck" in during) == (1, False)
    for outcome in ("busy", "lost", "unavailable"):
        assert during[f"redislock_{outcome}_total"] == 1
    assert during["redislock_wait_duration_seconds_count"] == 4
    assert during["redislock_hold_duration_seconds_count"] == 2
    assert set(re.findall(r"redislock_\w+", RULES)) <= {*before, *during}


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
@pytest.mark.parametrize(
    ("metric", "values", "fires"),
    [
        ("lost_total", "_x15 1x5", "LockLost"),
        ("lost_total", "1x15 2x5", "LockLost"),
        ("lost_total", "1x20", None),
        ("unavailable_total", "0+5x20", "LockUnavailable"),
        ("unavailable_total", "0x18 1x2", None),
        ("stuck", "0x10 1x10", "LockStuck"),
        ("stuck", "0x18 1x2", None),
    ],
)
def test_the_alerts(tmp_path, metric, values, fires):
    """`values` has one sample a minute, and the alerts are read after 20 minutes."""
    checks = [
        {"eval_time": "20m", "alertname": name, "exp_alerts": [{}] if name == fires else []}
        for name in re.findall(r"alert: (\w+)", RULES)
    ]
    series = [{"series": f"redislock_{metric}", "values": values}]
    tests = [{"interval": "1m", "input_series": series, "alert_rule_test": checks}]
    (tmp_path / "rules.yml").write_text(RULES)
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": tests}))
    subprocess.run(["promtool", "test", "rules", "test.yml"], cwd=tmp_path, check=True)
