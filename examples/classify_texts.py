"""An intent classifier that is saved, and gains a class after a restart. Needs replaybench[hf].

python examples/classify_texts.py
"""

import tempfile
from pathlib import Path

from replaybench import IncrementalClassifier

AT_LAUNCH = {
    "My parcel has not arrived": "delivery",
    "When will my order get here?": "delivery",
    "The tracking page has shown nothing new for days": "delivery",
    "I forgot my password": "password",
    "It will not let me log in": "password",
    "How do I reset my login details?": "password",
}
A_WEEK_LATER = {
    "I want my money back": "refund",
    "Please cancel the charge and repay me": "refund",
    "How long does a refund take?": "refund",
}
QUESTIONS = ["Where is my package?", "I am locked out of my account", "Can I be reimbursed?", "Is it going to rain?"]


def show(model):
    print(f"With {', '.join(model.classes_)}:")
    for question, probabilities in zip(QUESTIONS, model.predict_proba(QUESTIONS), strict=True):
        print(f"  {question:<32}{model.classes_[probabilities.argmax()]:<10}{probabilities.max():.2f}")


def launch(encoder, path):
    model = IncrementalClassifier(encoder).partial_fit(list(AT_LAUNCH), list(AT_LAUNCH.values()))
    model.save(path)
    show(model)


def after_a_restart(path):
    """It has only the file and the new texts."""
    model = IncrementalClassifier.load(path).partial_fit(list(A_WEEK_LATER), list(A_WEEK_LATER.values()))
    model.save(path)
    show(model)


def main(encoder, path):
    launch(encoder, path)
    after_a_restart(path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main("sentence-transformers/all-MiniLM-L6-v2", Path(folder, "intents"))
