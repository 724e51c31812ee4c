import importlib.metadata
import sys
from pathlib import Path

from faultbook.live.environment import recorder_settings, torch_version

FOLDER = Path("/record")


def test_the_recorder_is_turned_on_under_the_names_that_the_job_s_torch_reads():
    new = {
        "TORCH_FR_BUFFER_SIZE": "2000",
        "TORCH_FR_DUMP_TEMP_FILE": "/record/watch-trace_rank_",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
    }
    old = {"TORCH_NCCL_TRACE_BUFFER_SIZE": "2000", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE": "/record/watch-trace_rank_"}
    assert recorder_settings({}, FOLDER, (2, 13)) == new
    assert new.keys() - recorder_settings({}, FOLDER, (2, 16)).keys() == {"TORCH_NCCL_DUMP_ON_TIMEOUT"}
    assert recorder_settings({}, FOLDER, (2, 7)) == recorder_settings({}, FOLDER, None) == new | old


def test_what_the_user_set_is_left_alone():
    assert recorder_settings({"TORCH_FR_BUFFER_SIZE": "0"}, FOLDER, None) == {}
    own = {"TORCH_NCCL_TRACE_BUFFER_SIZE": "7", "TORCH_FR_DUMP_TEMP_FILE": "x", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}
    assert recorder_settings(own, FOLDER, None) == {}


def test_the_version_is_that_of_the_command_s_interpreter():
    assert importlib.metadata.version("torch").startswith("{}.{}.".format(*torch_version([sys.executable, "x.py"])))
