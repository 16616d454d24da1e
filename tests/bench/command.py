"""Running `bench` in this process."""

from click.testing import CliRunner

from bench.cli import main


def bench(*arguments, status=0):
    """What the command printed, on both streams."""
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output
