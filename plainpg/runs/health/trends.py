"""Symptoms in the metrics and the episodes, as training goes on."""

from dataclasses import dataclass

from ...console import Warnings, digits
from ...protocols import Agent, Episode, Metrics

EARLY = 0.5  # of the run: a collapse after this may be convergence, and a flat start before it may be exploration
COLLAPSED_ENTROPY = 0.005
COLLAPSED_STD = 0.02
LARGEST_KL = 0.3
LEAST_EXPLAINED = 0.03  # a sound critic may stay near 0.1 where every step pays the same
ENOUGH_UPDATES = 10  # to judge by
ENOUGH_EPISODES = 5


@dataclass
class Evidence:
    """It is saved, so that a resumed run is judged as an unbroken one."""

    critic_has_explained: bool = False
    return_has_varied: bool = False
    first_return: float | None = None
    episodes: int = 0
    collapsed_updates: int = 0  # in a row
    explaining_updates: int = 0  # in a row
    critic_updates: int = 0


class Trends:
    def __init__(self, agent: Agent, limit: int | None, warn: Warnings, evidence: Evidence) -> None:
        self.agent = agent
        self.limit = limit
        self.warn = warn
        self.evidence = evidence
        self.total_steps = agent.args.total_steps

    def check(self, metrics: Metrics, episodes: list[Episode]) -> None:
        progress = self.agent.global_step / self.total_steps
        self.check_entropy(metrics, progress)
        self.check_kl(metrics)
        if not self.evidence.critic_has_explained and getattr(self.agent.args, "baseline", True):
            self.check_critic(metrics, progress)
        if not self.evidence.return_has_varied:
            self.check_returns(episodes, progress)
        self.evidence.episodes += len(episodes)
        if not self.evidence.episodes:
            self.check_endings(progress)

    def check_entropy(self, metrics: Metrics, progress: float) -> None:
        std = metrics.get("charts/policy_std")
        entropy = metrics.get("losses/entropy", 1.0)
        collapsed = 0 <= entropy < COLLAPSED_ENTROPY if std is None else std < COLLAPSED_STD
        self.evidence.collapsed_updates = self.evidence.collapsed_updates + 1 if collapsed else 0
        if self.evidence.collapsed_updates >= 2 and progress <= EARLY:
            level = f"{entropy:.2g}" if std is None else f"a std of {std:.2g}"
            fix = "raise --ent-coef" if std is None else "raise --init-log-std or --ent-coef"
            symptom = f"The policy's entropy has collapsed to {level} by step {self.agent.global_step:,}"
            fix = f"If it is not done, lower --learning-rate or {fix}."
            self.warn("entropy", f"{symptom}, so it no longer explores. {fix}")

    def check_kl(self, metrics: Metrics) -> None:
        if (kl := metrics.get("losses/approx_kl", 0.0)) > LARGEST_KL:
            symptom = f"One update moved the policy by a KL of {kl:.2g}, where 0.01 to 0.05 is usual"
            self.warn("KL", f"{symptom}. The steps are too large: lower --learning-rate or --update-epochs.")

    def check_critic(self, metrics: Metrics, progress: float) -> None:
        """Two good updates in a row clear it: once a task is solved, its returns leave nothing to explain."""
        evidence = self.evidence
        explained = metrics.get("losses/explained_variance")
        if explained is None:
            return
        evidence.critic_updates += 1
        evidence.explaining_updates = evidence.explaining_updates + 1 if explained > LEAST_EXPLAINED else 0
        evidence.critic_has_explained = evidence.explaining_updates >= 2
        if not evidence.explaining_updates and progress >= EARLY and evidence.critic_updates >= ENOUGH_UPDATES:
            symptom = f"The critic explains nothing: its explained variance does not hold above {LEAST_EXPLAINED}"
            fix = "Check --vf-coef, --critic-learning-rate and --norm-reward, and that observations show the state."
            self.warn("critic", f"{symptom}, so it is not learning or cannot see enough. {fix}")

    def check_returns(self, episodes: list[Episode], progress: float) -> None:
        """Returns, not rewards: CartPole always pays 1, and teaches by how long its episodes last."""
        evidence = self.evidence
        for episode in episodes:
            if evidence.first_return is None:
                evidence.first_return = episode["return"]
            evidence.return_has_varied |= episode["return"] != evidence.first_return
        is_late = progress >= EARLY and evidence.episodes + len(episodes) >= ENOUGH_EPISODES
        if is_late and evidence.first_return is not None and not evidence.return_has_varied:
            symptom = f"The reward never varies: every episode has returned {digits(evidence.first_return)}"
            fix = "Check the reward. If it is sparse, shape it, or explore as examples/ppo_rnd.py does."
            self.warn("reward", f"{symptom}, so there is nothing to learn from. {fix}")

    def check_endings(self, progress: float) -> None:
        longest = self.agent.global_step // self.agent.args.num_envs
        limit = self.limit
        is_long = progress >= EARLY and longest > 1000
        is_overdue = longest > limit if limit else is_long
        if progress >= 1 or is_overdue:
            symptom = f"No episode has ended in {longest:,} steps of each env, so there is no return to log"
            fix = "Give --max-episode-steps, or train for longer, or on fewer envs."
            self.warn("endings", f"{symptom}. The env may never end, or the run be too short. {fix}")
