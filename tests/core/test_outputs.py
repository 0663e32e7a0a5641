import os
import resource
import stat
from pathlib import Path

from m2fpa_bench.core.outputs import write_output
from tests.support import spawn_command, write_random_image


def test_write_output_writes_into_pipe_without_replacing_it():
    os.mkfifo("pipe")
    read_descriptor = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    assert write_output(Path(), "pipe", "text") is None
    assert os.read(read_descriptor, 9) == b"text"
    assert stat.S_ISFIFO(os.stat("pipe").st_mode)
    os.close(read_descriptor)


def test_write_output_writes_through_redirected_descriptor():
    with Path("redirected").open("w") as file:
        assert write_output(Path("/dev/fd"), str(file.fileno()), "text") is None
    assert [path.read_text() for path in Path().iterdir()] == ["text"]


def test_write_output_advances_offset_of_redirected_descriptor():
    with Path("log").open("wb", buffering=0) as file:
        write_output(Path("/dev/fd"), str(file.fileno()), "table\n")
        file.write(b"done\n")
    assert Path("log").read_text() == "table\ndone\n"


def test_command_keeps_existing_file_when_disk_is_full():
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))

    write_random_image(Path("a.png"), 0)
    Path("poses.csv").write_text("original")
    process = spawn_command("pose", "a.png", "--landmarks", "none", preexec_fn=limit_file_size)
    assert process.returncode == 1
    assert "poses.csv" in process.stderr
    assert Path("poses.csv").read_text() == "original"
