from itertools import combinations

import pytest

from conveyor_pg import InvalidValue
from tests.together.features import FEATURES, Deduplication, Flow, Process, Schedule
from tests.together.scene import Scene

REFUSED = {
    (Flow, Deduplication): "a job in a flow cannot have a dedup_key",
    (Flow, Schedule): "a schedule adds one job, with no children",
    (Deduplication, Schedule): "a schedule cannot take the option dedup_key",
}


def case(kinds):
    marks = [pytest.mark.slow] if Process in kinds else []
    return pytest.param(kinds, id="-".join(kind.__name__ for kind in kinds), marks=marks)


@pytest.fixture
def scene(shared_store, tmp_path):
    return Scene(shared_store, tmp_path)


@pytest.mark.parametrize("pair", [case(pair) for pair in combinations(FEATURES, 2)])
def test_two_features_keep_both_promises_or_are_refused_at_once(scene, pair):
    features = [kind() for kind in pair]
    if pair in REFUSED:
        with pytest.raises(InvalidValue, match=REFUSED[pair]):
            scene.play(features)
        assert not scene.jobs() and not scene.queues[0].get_schedules()
        return
    scene.play(features)
    for feature in features:
        feature.check(scene)
    results = {job.data["label"]: job.result for job in scene.jobs() if job.state == "completed"}
    assert all(results.get(label) == label for label in scene.labels_that_must_run()), scene.jobs()


@pytest.mark.parametrize("kind", FEATURES)
def test_a_check_fails_if_its_feature_is_ignored(scene, kind):
    feature = kind()
    scene.play([feature], ignoring=feature)
    assert scene.runs()
    with pytest.raises(AssertionError):
        feature.check(scene)
