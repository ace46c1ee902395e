"""What a rank does together with the others."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fulgurite import torch_internals as internals
from fulgurite.torch_internals.distributed import store_of_the_job


def run_blocking(run: Callable[..., Sequence[Any]], *arguments: Any) -> Sequence[Any]:
    return list(map(internals.wait_for, run(*arguments)))


def agree(question: str, answer: str) -> str:
    """The answer that was given first, by any rank of the job. This waits for no other rank.

    So ranks may ask at different times, as they do when only one of them compiles.
    """
    if (store := store_of_the_job()) is None:
        return answer
    return store.compare_set(f"fulgurite/{question}", "", answer).decode()


def are_agreed(answers: Mapping[str, str]) -> bool:
    return all(agree(question, answer) == answer for question, answer in answers.items())
