"""The hours that each stage of a run takes on a cluster, as a range."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from eagle_train.drafts.base import HeadSpec
from eagle_train.recipe.model import Recipe
from eagle_train.records import Finding, Hyperparameters
from eagle_train.sizing import estimate
from eagle_train.sizing.cluster import Cluster
from eagle_train.sizing.rates import Range, Rates
from eagle_train.sizing.workload import Workload
from eagle_train.training.defaults import SMALLER_SHARES
from eagle_train.training.scaling import Scaling, some_steps
from eagle_train.training.schedule import Schedule, epoch_tokens

HOUR = 3600
SLOW_CLIENT, SLOW_DISK = 1e9, 0.25e9
"""At the slow end, in bytes a second: of states from all servers, and to each rank."""
AMPLE_CONCURRENCY, WORTH_ADVICE = 128, 1.5


@dataclass(frozen=True)
class Budget:
    recipe: Recipe
    spec: HeadSpec
    cluster: Cluster
    workload: Workload
    branch_tokens: int
    task_tokens: int
    """Those among them that are of copying tasks."""
    hyper: Hyperparameters
    rates: Rates = field(default_factory=Rates)

    @property
    def _state_bytes(self) -> int:
        """Of a token, as a server sends them."""
        return 2 * (self.spec.aux_width + self.spec.target_hidden_size)

    @property
    def _held_bytes(self) -> float:
        """That one request counts against `server.in_flight_gb`, which takes its reply to reach the limit."""
        work = self.workload
        return self._state_bytes * (work.distinct_prompt_tokens / work.requests + work.longest_reply)

    @property
    def concurrency(self) -> float:
        """The requests that each server has in hand."""
        cluster, server = self.cluster, self.recipe.server
        allowed = max(server.in_flight_gb * 1e9 / self._held_bytes, 1) / cluster.servers
        return min(server.concurrency, allowed, max(cluster.requests_held(self.workload.mean_tokens), 1))

    def _prefill(self, tokens: float) -> float:
        """The seconds of all servers together."""
        seconds = self.cluster.serving.prefill_seconds(tokens, self.workload.prefill_context)
        return seconds / self.cluster.servers

    def _asking(self, written: float, read: float) -> Range:
        """For the prompts, and so many tokens of replies that the target writes, and that it only reads."""
        at_once, work = self.concurrency, self.workload
        read += work.distinct_prompt_tokens
        step = self.cluster.serving.pass_seconds(max(at_once, 1), work.reply_context)
        low, high = self.rates.server_slowness.times(
            self._prefill(read) + written * step / (at_once * self.cluster.servers)
        )
        return Range(low, max(high, self._state_bytes * (read + written) / SLOW_CLIENT))

    @property
    def _replies(self) -> Range:
        kept, tokens = self.workload.kept_share, self.workload.reply_tokens
        return self._asking((1 - kept) * tokens, kept * tokens)

    @cached_property
    def _training_flops(self) -> float:
        """Those that the slowest rank of each step waits for. Branches count as more of the same replies."""
        examples = self.workload.examples
        steps = some_steps(Schedule(examples, replace(self.hyper, epochs=1)))
        scaling = Scaling(self.spec, self.hyper, self.recipe.compute.micro_batch_tokens)
        flops = sum(scaling.step(step, self.cluster.ranks) for step in steps)
        tokens = self.hyper.epochs * (self.workload.epoch_tokens + self.branch_tokens)
        smaller = sum(SMALLER_SHARES) * (self.recipe.eval.smaller_heads and not self.cluster.streams)
        return flops * tokens * (1 + smaller) / max(sum(map(epoch_tokens, steps)), 1)

    @property
    def _stored_bytes(self) -> int:
        """If all the states were."""
        uncapped = self.recipe.changed(store={"max_gb": None})
        branches = self.branch_tokens * estimate.reply_token_bytes(self.recipe, self.spec)
        return estimate.data_bytes(uncapped, self.workload, self.spec) + branches

    @property
    def _streamed(self) -> float:
        """The share of the states that the servers compute in every epoch."""
        return max(1 - self.recipe.store.half_cap / self._stored_bytes, 0)

    def _training(self) -> Range:
        own = self.rates.training_slowness.times(self._training_flops / self.cluster.serving.gpu.flops)
        tokens = self.workload.distinct_prompt_tokens + self.workload.reply_tokens
        served = self.rates.server_slowness.times(self._prefill(self.hyper.epochs * self._streamed * tokens))
        read = Range(0, self.hyper.epochs * self._stored_bytes / (SLOW_DISK * self.cluster.ranks))
        return Range(*map(max, own, served, read))

    @cached_property
    def stages(self) -> dict[str, tuple[Range, int]]:
        """Each one's seconds, and the GPUs that it holds."""
        cluster = self.cluster
        serving = cluster.servers * cluster.serving.gpus
        # Logged replies that are kept need the target now only for the states that will be stored.
        stages = {"replies": (self._replies.times(1 - self._streamed * self.workload.kept_share), serving)}
        if self.branch_tokens:
            # Tasks are read in a pass of their own, so each sort prefills the prompts.
            sorts = (self.branch_tokens - self.task_tokens, 0), (0, self.task_tokens)
            stages["branches"] = Range.sum(self._asking(*sort) for sort in sorts if any(sort)), serving
        return stages | {"training": (self._training(), cluster.ranks + serving * cluster.streams)}

    @property
    def gpu_hours(self) -> Range:
        return Range.sum(seconds.times(gpus / HOUR) for seconds, gpus in self.stages.values())

    def figures(self) -> dict[str, Any]:
        """The rates are those that keep the GPUs busy at the fast end of the range."""
        work, stages = self.workload, self.stages
        sent = self._state_bytes * (work.distinct_prompt_tokens + work.reply_tokens)
        return {
            "gpu_hours": self.gpu_hours._asdict(),
            "hours": Range.sum(seconds.times(1 / HOUR) for seconds, _ in stages.values())._asdict(),
            "stages": [
                {
                    "name": name,
                    "gpus": gpus,
                    "hours": seconds.times(1 / HOUR)._asdict(),
                    "gpu_hours": seconds.times(gpus / HOUR)._asdict(),
                }
                for name, (seconds, gpus) in stages.items()
            ],
            "network_bytes_per_second": sent / self._replies.low,
            "training_bytes_per_second": self.hyper.epochs
            * self._stored_bytes
            / max(stages["training"][0].low, 1),
        }

    def assumptions(self) -> list[str]:
        cluster = self.cluster
        servers = f"{cluster.servers} extraction server{'s' * (cluster.servers > 1)}"
        return [
            f"The GPU is the {cluster.serving.gpu}.",
            f"The replies come from {servers}, with about {max(self.concurrency, 1):.0f} requests in flight on each. "
            "The prefix cache has what a prompt shares with an earlier one."
            + " distill starts only one server by itself, so start them all, and give each as --server."
            * (cluster.servers > 1),
            f"Training takes {self.hyper.epochs} epochs on {cluster.ranks} GPU{'s' * (cluster.ranks > 1)}, "
            + (
                "while the servers compute the states that are not stored." * cluster.streams
                or "once the servers have stopped."
            ),
            *self.rates.sources,
            f"At the slow end, states come from the servers at {SLOW_CLIENT / 1e9:g} GB/s, and reach each training GPU "
            f"at {SLOW_DISK / 1e9:g} GB/s. Downloading models and starting servers are not counted.",
        ]

    def findings(self) -> list[Finding]:
        """Where the recipe's limits, which suit a server that has other work, leave these servers idle."""
        gigabytes = max(round(AMPLE_CONCURRENCY * self.cluster.servers * self._held_bytes / 1e9), 1)
        server = {"concurrency": AMPLE_CONCURRENCY, "in_flight_gb": gigabytes}
        other = replace(self, recipe=self.recipe.changed(server=server))
        gain = self._replies.low / other._replies.low
        if gain < WORTH_ADVICE:
            return []
        message = f"With more requests in flight, the replies would come about {gain:.1f} times as fast."
        fix = (
            f"If the servers have no other work, give distill or capture --set server.concurrency={AMPLE_CONCURRENCY} "
            f"--set server.in_flight_gb={gigabytes}. That many GB of states in all may then wait in the servers' "
            "/dev/shm, which must have the room."
        )
        return [Finding("idle_servers", "info", message, fix)]
