from experiments.commands import gate, here, no_report, trained  # noqa: F401
