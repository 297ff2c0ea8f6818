import re

import pytest

from kernelzoo_bench.suite.policy import THRESHOLDS, Policy

ENTRY = {"cases": "Norm", "figure": "device_time", "reason": "Why"}


@pytest.mark.parametrize("value", [0.05, "5%", " 5.0 % "])
def test_a_threshold_is_a_fraction_or_a_percentage(value):
    policy = Policy.from_settings({"thresholds": {"host_cost": value}})
    assert policy.thresholds == THRESHOLDS | {"host_cost": 0.05}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([], '"check" is []; expected an object'),
        ({"threshold": {}}, 'did you mean "thresholds"?'),
        ({"thresholds": {"device-time": 0.1}}, 'did you mean "device_time"?'),
        ({"thresholds": {"error": 5}}, '"check.thresholds.error" is 5; expected a percentage'),
        ({"thresholds": {"error": True}}, "is true; expected a percentage"),
        ({"thresholds": {"error": "0%"}}, "above 0"),
        ({"thresholds": {"error": float("nan")}}, "is NaN"),
        ({"false_alarm_rate": "60%"}, "below 50%"),
        ({"accept": ENTRY}, "expected a list"),
        ({"accept": [{"cases": ".", "figure": "error"}]}, '"check.accept[0]" has no "reason"'),
        ({"accept": [ENTRY | {"reason": " "}]}, "expected some text"),
        ({"accept": [ENTRY | {"figure": "speed"}]}, "expected one of device_time"),
        ({"accept": [ENTRY | {"cases": "Norm("}]}, "expected a regular expression"),
    ],
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Policy.from_settings(settings)
