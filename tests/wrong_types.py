"""Calling a function with every kind of value that is wrong for an argument."""

import numpy as np

from replaybench import ReplayBenchError

WRONG = {"none": None, "text": "?", "number": 1.5, "list": [object()], "dict": {"?": "?"}, "array": np.ones((2, 2))}
WRONG |= {"object": object(), "tuple": ("loss", np.ones(2))}


def faults_of(call, arguments):
    """`arguments` gives, for each, the kinds of value that are not wrong for it."""
    faults = []
    for argument, allowed in arguments.items():
        for kind in WRONG.keys() - allowed.split():
            try:
                call(**{argument: WRONG[kind]})
                faults.append((argument, kind, "accepted"))
            except Exception as error:
                if not isinstance(error, ReplayBenchError) or "\n" in str(error):
                    faults.append((argument, kind, error))
    return faults
