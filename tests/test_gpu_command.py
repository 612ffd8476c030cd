from benchmarks.gpu.__main__ import main


def test_the_gpu_command_runs_to_its_end_on_a_cpu(mini_by_default, capsys):
    main(["--device", "cpu"])  # which exits if a check fails
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("resumed as cpu", "stock Trainer", "stock generate"))
