import pytest

from hvdcpp._bench import flags


def test_the_defaults_are_those_of_nccl_tests():
    options = flags.parse(["allreduce"])
    assert (options.minbytes, options.maxbytes, options.stepbytes) == (32 << 20, 32 << 20, 1 << 20)
    assert (options.iters, options.warmup_iters, options.check, options.average) == (20, 1, 1, 1)
    assert (options.datatype, options.op, options.root) == ("float", "sum", 0)


def test_a_command_line_of_nccl_tests_is_understood():
    options = flags.parse(["reduce_scatter", "-b", "8", "-e", "1.5g", "-f", "2", "-g", "1", "-J", "out.json"])
    assert (options.command, options.minbytes, options.maxbytes) == ("reducescatter", 8, 3 << 29)
    assert options.json.name == "out.json"


@pytest.mark.parametrize(("flag", "text", "size"), [("-e", "4KiB", 4096), ("-b", "64M", 64 << 20)])
def test_one_end_moves_the_other_out_of_its_way(flag, text, size):
    options = flags.parse(["broadcast", flag, text])
    assert options.minbytes == options.maxbytes == size


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "required: COMMAND"),
        ("reduce", "invalid choice: 'reduce'"),
        ("allreduce -b 4X", "'4X' is not a size"),
        ("allreduce -b 2M -e 1M", "more than the 1048576 of -e"),
        ("allreduce -i 0", "the size never grows"),
        ("allreduce -n 0", "not a whole number from 1 up"),
        ("allreduce -f 1.5", "not a whole number from 1 up"),
        ("allreduce -g 8", "start more ranks"),
        ("broadcast -r -1", "not a whole number from 0 up"),
        ("allreduce --offset 4,,8", "not a list of bytes"),
        ("train resnet", "none of wide, deep, transformer"),
        ("train --scale nan", "not a number above 0"),
    ],
)
def test_bad_flags_get_one_line(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        flags.parse(words.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
