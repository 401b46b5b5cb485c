from types import SimpleNamespace

from hdgan.training import clock


def test_training_clock_excludes_encoding_during_a_pause_once(monkeypatch):
    sampler, wall_clock = SimpleNamespace(encoding_seconds=0), SimpleNamespace(seconds=0)
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: wall_clock.seconds))
    training_clock = clock.TrainingClock(sampler)
    wall_clock.seconds, sampler.encoding_seconds = 10, 3
    with training_clock.pause():
        wall_clock.seconds, sampler.encoding_seconds = 30, 15
    assert training_clock.read_seconds() == 7
