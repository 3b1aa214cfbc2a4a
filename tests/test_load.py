"""Time zones, error messages and dependency requirements of `sknbn.load`."""

import datetime as dt
import tomllib
import zipfile
from pathlib import Path
from zoneinfo import ZoneInfo

import dateutil.tz
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from packaging.requirements import Requirement

import sknbn
from sknbn import BayesianNetworkEstimator

NAMED_ZONES = [
    ZoneInfo("Europe/Brussels"),
    dateutil.tz.gettz("America/New_York"),
    dt.UTC,
]
OTHER_ZONES = [
    dateutil.tz.tzutc(),
    dateutil.tz.tzlocal(),
    dateutil.tz.tzoffset("IST", 19800),
    dt.timezone(dt.timedelta(hours=-3), "BRT"),
]
CONVERSIONS = {
    "timestamps": pd.Series,
    "datetimes": lambda dates: pd.Series(dates.to_pydatetime(), dtype=object),
    "intervals": lambda dates: pd.Series(pd.IntervalIndex.from_breaks(dates)),
}


def replace_in_document(path, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert old in members["model.json"]
    members["model.json"] = members["model.json"].replace(old, new)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
@pytest.mark.parametrize("zone", NAMED_ZONES + OTHER_ZONES, ids=repr)
def test_load_restores_labels_in_any_time_zone(zone, convert, tmp_path):
    dates = pd.to_datetime(["2020-01-01", "2020-07-01", "2020-12-01"]).tz_localize(zone)
    X = pd.DataFrame({"a": convert(dates)})
    model = BayesianNetworkEstimator([]).fit(X)
    model.save(path := tmp_path / "model.sknbn")
    loaded = sknbn.load(path)
    assert loaded.states_ == model.states_
    assert [*map(str, loaded.states_["a"])] == [*map(str, model.states_["a"])]
    assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
    if zone in NAMED_ZONES and convert is pd.Series:
        assert repr(loaded.states_) == repr(model.states_)


@pytest.mark.parametrize(
    "name", [b"Mars/Olympus", b"dateutil/Mars", b"tzfile('/usr/share/zoneinfo/CET')"]
)
def test_load_uses_utc_offset_for_unknown_time_zone(name, tmp_path):
    dates = pd.to_datetime(["2020-01-01", "2020-07-01"]).tz_localize("Europe/Rome")
    X = pd.DataFrame({"a": pd.IntervalIndex.from_breaks(dates), "b": dates[:1]})
    model = BayesianNetworkEstimator([]).fit(X)
    model.save(path := tmp_path / "model.sknbn")
    replace_in_document(path, b"Europe/Rome", name)
    loaded = sknbn.load(path)
    assert loaded.states_ == model.states_
    assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'["yes", "no"]', b'["no", "no"]', "The states of 'asia' must be distinct"),
        (b'"Graph"', b'"Grape"', r"The entry 'Grape' is missing or unknown\. Restore"),
    ],
)
def test_load_error_states_cause(asia, old, new, message, tmp_path):
    asia.save(path := tmp_path / "model.sknbn")
    replace_in_document(path, old, new)
    with pytest.raises(ValueError, match=f"damaged: {message}"):
        sknbn.load(path)


def test_requirements_exclude_skops_that_calls_functions_on_load():
    text = (Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8")
    requirements = map(Requirement, tomllib.loads(text)["project"]["dependencies"])
    (skops,) = (x for x in requirements if x.name == "skops")
    assert list(skops.specifier.filter(["0.12", "0.14.9", "0.15"])) == ["0.15"]
