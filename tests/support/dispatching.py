"""A dispatcher with no network and a fake clock, whose workers' reports are written by hand."""

from phasesplit.core.events import Report, Token, WorkerLoad
from phasesplit.core.kv.block_hashes import cache_scope_of, short_block_hashes
from phasesplit.core.sampling import SampledToken, SamplingParams
from phasesplit.core.step_cost import StepCostModel, StepLimits
from router.scheduling.cluster_state import ClusterState, Slo
from router.scheduling.dispatcher import Dispatcher
from router.scheduling.policies import POLICIES
from router.scheduling.request import Request
from router.scheduling.worker_state import Role, WorkerState

# 10 ms a step, and 1 ms for each prompt token or stream in it.
COST_MODEL = StepCostModel(0.01, 0.001, 0, 0.001, 0, tail_factor=1)


class Harness:
    def __init__(self, *names, blocks=100, policy="static", max_queued=1024, slo=(2, 0.1)):
        self.now_s, self.sent, self.limits = 0.0, [], {}
        cluster = ClusterState(POLICIES[policy].allows_borrowing, Slo(*slo))
        self.dispatcher = Dispatcher(
            cluster, POLICIES[policy], self._send, lambda: self.now_s, 0, max_queued
        )
        self.workers, self._blocks = self.dispatcher.cluster.workers, blocks
        for name in names:
            self.join(name)

    def _send(self, name, command):
        if isinstance(command, StepLimits):
            self.limits[name] = command
        else:
            self.sent.append((name, command))

    def join(self, name, cost_model=COST_MODEL, blocks=None):
        role = Role(name.partition("-")[0])
        self.dispatcher.worker_joined(
            WorkerState(name, role, f"{name}:1", blocks or self._blocks, 256, cost_model, 4096)
        )

    def request(self, prompt=10, max_tokens=5, tenant=b""):
        """A prompt that is given as tokens, and not as a length, uses the cache."""
        if isinstance(prompt, int):
            return Request([1] * prompt, SamplingParams(max_tokens), lambda: None, tenant)
        scope = cache_scope_of(tenant, "")
        sharing = (tenant, scope, short_block_hashes(scope, prompt))
        return Request(prompt, SamplingParams(max_tokens), lambda: None, *sharing)

    def submit(self, *arguments, **options):
        self.dispatcher.submit(request := self.request(*arguments, **options))
        return request

    def report(self, name, *events, used_blocks=0, after_s=0, holds=(), waiting=0, num_decodes=0):
        """It has `waiting` prompt tokens to compute, and `holds` these tokens in its cache."""
        self.now_s += after_s
        cost_model, num_prefills = self.workers[name].cost_model, int(waiting > 0)
        prompt_load = (num_prefills, waiting, cost_model.prefill_s(0, waiting))
        load = WorkerLoad(
            used_blocks,
            num_prefills + num_decodes,
            *prompt_load,
            num_decodes,
            num_decodes,
            num_decodes,
        )
        short_hashes = short_block_hashes(cache_scope_of(b"", ""), holds)
        self.dispatcher.worker_reported(
            name, Report(events, load, cost_model, idle_hashes=short_hashes)
        )


def route(request):
    return request.attempt.prefill.name, request.attempt.decode.name


def token(attempt_id, position, token_id, finish_reason=None, **fields):
    return Token(attempt_id, position, SampledToken(token_id, **fields), finish_reason)
