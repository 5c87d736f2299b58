"""Asks W&B's server. Every wait ends, and whatever fails is told in one line."""

import os
import queue
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

import requests

if TYPE_CHECKING:
    import wandb

Item = TypeVar("Item")
PATIENCE = 10  # seconds of silence, after which we look for the cause
MOST_SILENCES = 6  # in a row, while the server seems well: a long history takes a while
# The SDK retries in silence, for as long as it takes. These small queries show what it is being told.
PROBES = {
    "Runs": "runs(first: 1) { edges { node { name } } }",
    "RunParquetHistory": "run(name: $name) { parquetHistory(liveKeys: []) { parquetUrls } }",
    "HistoryPage": "run(name: $name) { history(minStep: 0, maxStep: 1) }",
}


class Server:
    def __init__(self, project: str) -> None:
        if not re.fullmatch(r"[^/]+/[^/]+", project):
            raise ValueError(f"`{project}` is not a project of W&B. Write it as ENTITY/PROJECT.")
        self.project = project
        self.run_id = ""  # that is being read
        self.api: wandb.Api | None = None

    def stream(self, work: Callable[["wandb.Api"], Iterator[Item]]) -> Iterator[Item]:
        """What `work` yields. It runs in a thread that we can leave behind."""
        found: queue.Queue[list[Item] | Exception] = queue.Queue()

        def produce() -> None:
            import wandb

            try:
                self.api = wandb.Api(timeout=PATIENCE * MOST_SILENCES)
                for item in work(self.api):
                    found.put([item])
                found.put([])
            except Exception as error:  # the SDK has no one type for a failure
                found.put(error)

        threading.Thread(target=produce, daemon=True).start()
        while news := self.wait_for(found):
            if isinstance(news, Exception):
                raise ValueError(self.explain(news)) from None
            yield from news

    def wait_for(self, found: queue.Queue[Item]) -> Item:
        trouble = ""
        for _ in range(MOST_SILENCES):
            with suppress(queue.Empty):
                return found.get(timeout=PATIENCE)
            had_trouble = bool(trouble)
            trouble = self.find_trouble()
            if trouble and had_trouble:
                break
        raise ValueError(self.failure(trouble or f"it sent nothing for {PATIENCE * MOST_SILENCES} seconds"))

    def find_trouble(self) -> str:
        import wandb

        entity, name = self.project.split("/")
        address = f"{wandb.setup().settings.base_url}/graphql"
        login = ("api", getattr(self.api, "api_key", None) or os.getenv("WANDB_API_KEY", ""))
        for title, fields in PROBES.items():
            needs_run = "$name" in fields
            if needs_run and not self.run_id:
                continue
            parameters = "$entity: String!, $project: String!" + needs_run * ", $name: String!"
            query = f"query {title}({parameters}) {{ project(entityName: $entity, name: $project) {{ {fields} }} }}"
            request: dict = {"query": query, "variables": {"entity": entity, "project": name, "name": self.run_id}}
            try:
                reply = requests.post(address, json=request, auth=login, timeout=PATIENCE / 2)
            except requests.Timeout:
                return "it does not answer"
            except requests.RequestException:
                return "it cannot be reached"
            if reply.status_code == 429 or reply.status_code >= 500:
                return f"HTTP {reply.status_code}: {reply.reason}"
        return ""

    def failure(self, cause: str) -> str:
        return f"W&B failed to answer for {self.project} ({cause}). Try again later: what was fetched is kept."

    def explain(self, error: Exception) -> str:
        import wandb

        cause = " ".join(str(error).split())[:200]
        if isinstance(error, wandb.errors.UsageError | wandb.errors.AuthenticationError):
            return f"W&B has no API key, or refused it ({cause}). Run `wandb login`."
        if re.search("(?i)could not find project|not found", cause):
            return f"W&B has no project {self.project} that you may read. Check its entity and its name."
        return self.failure(cause)
