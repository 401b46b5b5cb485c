"""Training with the cache on a full tmpfs."""

import shlex

from tests.helpers import make_cli_command, make_train_arguments, run_with_tmpfs


def test_train_reports_a_full_cache_disk_and_accepts_the_retry(patch_dataset, tmp_path, monkeypatch):
    (cache := tmp_path / "cache").mkdir()
    monkeypatch.setenv("HDGAN_CACHE", str(cache))
    first_command, second_command = (
        shlex.join(make_cli_command(*make_train_arguments(patch_dataset, tmp_path / name), "train.max_steps=1"))
        for name in ("first", "second")
    )
    # The first run caches everything but the embeddings. Two free pages hold the small entries, but not those.
    script = f"""
        {first_command} 2>/dev/null; rm -r "$HDGAN_CACHE/embeddings"
        cat /dev/zero >"$HDGAN_CACHE/filler" 2>/dev/null; truncate -s -8K "$HDGAN_CACHE/filler"
        {second_command}; echo "status $?"
        rm "$HDGAN_CACHE/filler"
        {second_command} 2>/dev/null; echo "status $?"
    """
    process = run_with_tmpfs(cache, script)
    assert [line for line in process.stdout.splitlines() if line.startswith("status")] == ["status 1", "status 0"]
    assert f"No space left on device: {cache / 'embeddings'}" in process.stderr.splitlines()[-1]
    assert "hdgan cache clear" in process.stderr
    assert "Traceback" not in process.stderr
