import faultbook
import pytest
from faultbook.drills.registry import plan_of


def test_an_edited_job_keeps_the_conditions_that_it_does_not_state():
    job = plan_of("full-disk").job()
    bare = "\r\n".join(line for line in job.splitlines() if not line.startswith("#:"))
    result = faultbook.drill("full-disk", script=f"print('mine', flush=True)\r\n{bare}")
    assert (result.edited, result.surprises, result.fixed.findings[0].cause) == (True, [], "storage.full")
    assert result.fixed.log.startswith("mine")
    assert "Your version of `full-disk` failed" in repr(result)


@pytest.mark.parametrize(
    ("script", "words"),
    [("#: ranks = many\n", "ranks must be a whole number"), ("#: shm = 1G\n", "no setting 'shm'"), (7, "the text of")],
)
def test_a_bad_edit_is_named(script, words):
    with pytest.raises(faultbook.FaultbookError, match=words):
        faultbook.drill("shm-sigbus", script=script)
