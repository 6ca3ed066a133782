"""The requests and outputs of an engine, and the interface that local and server backends share."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from eval.metadata import ModelInfo, RunSettings

if TYPE_CHECKING:
    from eval.interventions.intervention import Intervention

ENGINE_VERSION = 1  # increment it when a change to the engine can change a reply


@dataclass(frozen=True, eq=False)
class Request:
    """A question about a job's image, with an optional intervention and object mask."""

    id: str
    question: str
    intervention: Intervention | None = None
    mask: bytes | Path | None = None
    reply_start: tuple[int, ...] = ()  # forced first tokens of the reply, which the output does not repeat


@dataclass(frozen=True)
class Alternatives:
    """Alternative texts for one position in a reply. Each is scored as a whole."""

    start: int  # a character index in the reply, or in its follow-up
    in_follow_up: bool
    texts: tuple[str, ...]
    not_followed_by: str  # the next token must not begin with any of these characters


@dataclass(frozen=True, eq=False)
class GenerationRequest(Request):
    """Requests the greedy reply."""

    needs_follow_up: Callable[[str], bool] | None = None  # called with the finished reply
    max_tokens: int | None = None  # truncates the reply before the engine's budget
    alternatives: Callable[[RequestOutput], Alternatives | None] | None = None  # called with the finished output
    is_needed: Callable[[], bool] | None = None  # called after each token; False stops the reply


@dataclass(frozen=True, eq=False)
class LogprobRequest(Request):
    """Requests the log-probability that the reply starts with each continuation, given as text or as tokens."""

    continuations: Sequence[str | Sequence[int]] = ()
    not_followed_by: str = ""  # as for `Alternatives`


@dataclass(frozen=True, eq=False)
class Job:
    """One stored image and all requests about it. `seed` seeds its random controls."""

    image: bytes | Path
    requests: Sequence[Request]
    seed: int = 0


@dataclass(frozen=True)
class FollowUp:
    """The response to the cue that follows a reply with no count."""

    text: str
    cut_off: bool


@dataclass(frozen=True)
class Refusal:
    """A server's reason for not completing a request."""

    reason: str
    is_transient: bool = False  # a server failure, as opposed to a rejection of the row


@dataclass(frozen=True)
class RequestOutput:
    """The result of one request."""

    request: Request
    text: str = ""
    cut_off: bool = False
    tokens: Sequence[int] = ()
    token_ends: Sequence[int] = ()  # the text's length after each token
    log_probs: Sequence[float] = ()  # of each token of a reply and of its end, or of each continuation
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)  # by recorder; of the first continuation
    alternative_log_probs: Sequence[float] | None = None
    stopped_early: bool = False  # by its request's `max_tokens` or `is_needed`
    resolved_intervention: Request | None = None  # the request with the option that an adaptive method selected
    edit_rate: float | None = None  # the fraction of eligible attention rows that a published method changed
    follow_up: FollowUp | None = None
    refusal: Refusal | None = None


def derive_image_seed(pixel_digest: str) -> int:
    """Derive a job's seed from the hexadecimal `pixel_digest` of its image."""
    return int(pixel_digest[:15], 16)


class Engine(Protocol):
    """A started model, local or on a server."""

    @property
    def cache_mode(self) -> str:
        """The selected cache mode, which a run stores as `engine_path`."""

    @property
    def parameters(self) -> int | None:
        """The model's parameter count, if it is known."""

    @property
    def self_check(self) -> str | None:
        """The summary of the start-up checks, if there are any."""

    def run_jobs(self, jobs: Iterable[Job]) -> Generator[RequestOutput]:
        """Yield the output of each request of `jobs` once, in order of completion."""


@dataclass(frozen=True)
class Backend:
    """A model that has been validated but not started."""

    model_info: ModelInfo
    run_settings: dict[str, RunSettings]  # by each cache mode that the engine might select
    interventions: list[Intervention]
    start_engine: Callable[[], Engine]
    needs_masks: bool = False
    image_token: str | None = None  # which a question must not contain
    addresses: tuple[str, ...] = ()  # of a server, whose weights are unknown: a digest for each alias of its URL
