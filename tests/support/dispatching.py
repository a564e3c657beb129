"""A dispatcher with no network and a fake clock, whose workers' reports are written by hand."""

from phasesplit.core.block_hashes import scope_of, tags_of
from phasesplit.core.events import Load, Report, Token
from phasesplit.core.sampling import Sampled, Sampling
from phasesplit.core.step_cost import Pace, StepRules
from router.scheduling.cluster_state import Objective, Role, WorkerLoad
from router.scheduling.dispatcher import Dispatcher
from router.scheduling.policies import POLICIES
from router.scheduling.request import Request

# 10 ms a step, and 1 ms for each prompt token or stream in it.
PACE = Pace(0.01, 0.001, 0, 0.001, 0, jitter=1)


class Harness:
    def __init__(self, *names, blocks=100, policy="static", max_queued=1024, objective=(2, 0.1)):
        self.now_s, self.sent, self.rules = 0.0, [], {}
        self.dispatcher = Dispatcher(
            POLICIES[policy], self._send, lambda: self.now_s, 0, max_queued, Objective(*objective)
        )
        self.workers, self._blocks = self.dispatcher.ledger.workers, blocks
        for name in names:
            self.join(name)

    def _send(self, name, command):
        if isinstance(command, StepRules):
            self.rules[name] = command
        else:
            self.sent.append((name, command))

    def join(self, name, pace=PACE, blocks=None):
        role = Role(name.partition("-")[0])
        self.dispatcher.worker_joined(
            WorkerLoad(name, role, f"{name}:1", blocks or self._blocks, 256, pace)
        )

    def request(self, prompt=10, max_tokens=5, tenant=b""):
        """A prompt that is given as tokens, and not as a length, uses the cache."""
        if isinstance(prompt, int):
            return Request([1] * prompt, Sampling(max_tokens), lambda: None, tenant)
        scope = scope_of(tenant, "")
        sharing = (tenant, scope, tags_of(scope, prompt))
        return Request(prompt, Sampling(max_tokens), lambda: None, *sharing)

    def submit(self, *arguments, **options):
        self.dispatcher.submit(request := self.request(*arguments, **options))
        return request

    def report(self, name, *events, used_blocks=0, after_s=0, holds=(), waiting=0, streams=0):
        """It has `waiting` prompt tokens to compute, and `holds` these tokens in its cache."""
        self.now_s += after_s
        pace, prompts = self.workers[name].pace, int(waiting > 0)
        prompt_load = (prompts, waiting, pace.prompt_s(0, waiting))
        load = Load(used_blocks, prompts + streams, *prompt_load, streams, streams, streams)
        tags = tags_of(scope_of(b"", ""), holds)
        self.dispatcher.worker_reported(name, Report(events, load, pace, gained_tags=tags))


def route(request):
    return request.attempt.prefill.name, request.attempt.decode.name


def token(attempt_id, position, token_id, finish_reason=None, **fields):
    return Token(attempt_id, position, Sampled(token_id, **fields), finish_reason)
